"""Bundles a function from the source of published packages, and runs it in a clean venv."""

from __future__ import annotations

import json
from pathlib import Path

from benchmarks.bench import BUNDLE, Bench, row

# For each distribution: an import, and an expression that does real work with it.
CALLS = {
    "attrs": ("import attrs", "attrs.asdict(attrs.make_class('P', ['x'])(1))"),
    "babel": ("from babel import numbers", "numbers.format_decimal(1234.5, locale='de')"),
    "click": ("import click, click.testing as t", "t.CliRunner().invoke(click.Command('x'), ['--help']).output"),
    "django": ("import django.conf as c, django.template as t", "c.settings.configure(USE_I18N=False) or t.Engine().from_string('{{ x|upper }}').render(t.Context({'x': 'a'}))"),
    "docutils": ("import docutils.core", "docutils.core.publish_parts('*a*', writer='html')['body']"),
    "jinja2": ("import jinja2", "jinja2.Template('{{ x|title }}').render(x='a b')"),
    "jsonschema": ("import jsonschema", "jsonschema.Draft7Validator({'type': 'string'}).is_valid(1)"),
    "markdown": ("import markdown", "markdown.markdown('# a', extensions=['markdown.extensions.toc'])"),
    "networkx": ("import networkx as nx", "nx.shortest_path(nx.path_graph(4), 0, 3), len(nx.graph_atlas(9))"),
    "pygments": ("import pygments.lexers as lexers", "len(list(lexers.get_lexer_by_name('c').get_tokens('int x;')))"),
    "python-dateutil": ("import dateutil.parser", "dateutil.parser.parse('3 May 2020').isoformat()"),
    "pytz": ("import datetime, pytz", "pytz.timezone('Europe/Zurich').localize(datetime.datetime(2020, 7, 1)).isoformat()"),
    "requests": ("import requests", "requests.Request('GET', 'http://localhost/', params={'a': 'é'}).prepare().url"),
    "rich": ("import rich.console, rich.markdown as m", "len(rich.console.Console(width=20).render_lines(m.Markdown('# é 世')))"),
    "sympy": ("import sympy", "str(sympy.integrate(sympy.sin(sympy.Symbol('x')) ** 2))"),
}  # fmt: skip
MAIN = """
{imports}
def run():
    value = {expression}
    import os, sys
    here = os.getcwd() + os.sep
    files = {{vars(m).get("__file__") or "" for m in list(sys.modules.values()) if hasattr(m, "__dict__")}}
    return value, sum(f.startswith(here) and ".venv" not in f for f in files)
"""


def report(folder: Path) -> None:
    row("Package", "Runs", "Warnings", "Modules in all", "Shipped", "Imported by the call")
    row(*["---"] * 6)
    for name, (imports, expression) in CALLS.items():
        bench = Bench(folder / name)
        bench.adopt(name)
        (bench.folder / "main.py").write_text(MAIN.format(imports=imports, expression=expression))
        direct = bench.run([bench.python, "-c", "import json, main; print(json.dumps(main.run()))"])
        value, imported = json.loads(direct.stdout)
        built = json.loads(
            bench.run([BUNDLE, "build", "main:run", "-o", "out", "--json"], check=False).stdout
        )
        job = json.loads(bench.run([BUNDLE, "run", "out", "--json"], check=False).stdout)
        error = built.get("error") or job.get("error")
        verdict = (
            f"no: {error['message']!r:.200}"
            if error
            else "yes"
            if job["result"][0] == value
            else "differs"
        )
        everything = sum(".venv" not in file.parts for file in bench.folder.rglob("*.py"))
        shipped = sum(source["path"].endswith(".py") for source in built.get("sources", ()))
        row(name, verdict, len(built.get("warnings", ())), everything, shipped, imported)
