"""A mention with the places that it means, and how much it says that the job needs them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

from bundler.scan.data.mentions import Origin, PathMention
from bundler.scan.data.policy import Evidence, evidence_of
from bundler.scan.data.roles import Roles
from bundler.scan.source.flows import ROLES, Role
from bundler.scan.source.patterns import GAP


@dataclass
class Match:
    mention: PathMention
    pattern: Path
    places: list[Path]
    most: Evidence = Evidence.INPUT  # It is lower if this job may never use the mention.
    is_by_name: bool = False  # Only the end of each place's path was given.
    # The evidence so far. More code may be found later, and with it more uses.
    evidence: Evidence | None = None
    roles: frozenset[Role] = frozenset()
    is_too_large: bool = False

    def judge(self, known: Roles) -> Evidence:
        mention = self.mention
        self.roles = roles_of(mention, known)
        if mention.use == "test" and all(map(os.path.isdir, self.places)):
            return Evidence.OUTPUT  # An empty folder passes that test too.
        is_given = mention.origin is Origin.COMMAND
        evidence = evidence_of(self.roles, mention.is_path, is_given)
        # `f"{name}.csv"` means one file, and says nothing of which.
        is_vague = mention.text.startswith(GAP) and "/" not in mention.text
        is_vague &= mention.use != "list"
        return min(evidence, Evidence.WORD if is_vague else self.most)


def roles_of(mention: PathMention, known: Roles) -> frozenset[Role]:
    if mention.use in ROLES:
        return frozenset([ROLES[mention.use]])
    if mention.node and mention.site.file:
        return known.of_expression(mention.site.file, mention.node)
    if mention.use == "path":  # A program whose code cannot be read gets it.
        return frozenset(["pass"])
    return known.of_setting(mention.key, mention.origin is Origin.COMMAND)
