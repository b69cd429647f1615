"""Source for a client whose every listing of outputs has a file that NFS never stops hiding."""

HIDE_AN_OUTPUT = """
from bundle_runner.formats import rundir
from bundler.transport.agent import Agent
from bundler.transport.base import FileInfo

listing, rundir.STALE_SECONDS = Agent.files_and_links_in, -1
hidden = FileInfo("a.executed.ipynb", 0, 0, is_hidden=True)
Agent.files_and_links_in = lambda host, folder: [*listing(host, folder), hidden]
"""
CLI_WITH_HIDDEN_OUTPUT = f"{HIDE_AN_OUTPUT}\nfrom bundler.__main__ import main\nmain()"
