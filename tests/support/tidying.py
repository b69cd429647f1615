"""Starts the daily clean-up on any back end, in a root of its own, and waits for its effect."""

from tests.support.user import eventually

START = """
import time
from bundler.jobs import housekeeping
from bundler.jobs.site import Site
from bundler.transfer.send import Places
from bundler.transport.base import Upload

site = Site.named(None)
root = f"{site.find_places().root}/tidied"
places = Places(root, f"{root}/runs")
blob = places.blob("0" * 64)
"""
TIDY = """
site.host.put([Upload.of(path, b"old") for path in (blob, f"{root}/.bundle-tidied")])
time.sleep(0.1)
housekeeping.DAY = 0
housekeeping.find_garbage = None  # The command itself must not search.
housekeeping.tidy_in_passing(site, places, 1)
"""


def assert_tidies_after_the_command_has_ended(user):
    user.script(START + TIDY)
    eventually(lambda: user.script(f"{START}print(site.host.sizes([blob]))").stdout == "[None]\n")
