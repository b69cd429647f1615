"""Reaching into a running job."""

import signal

import pexpect
from playwright.sync_api import expect

from tests.support.browser import browser_page
from tests.support.user import eventually, read_until

DEBUGGED = """
    def run():
        total = 0
        for number in (20, 1):
            breakpoint()
            total += number
        return total
"""


def test_a_shell_opens_beside_a_job_and_leaves_it_running(user, tmp_path):
    flags = ("--arg", f"gate={tmp_path}/gate", "--setenv", "COLOUR=teal", "--detach")
    job = user.copy("jobs").json("run", "work:wait_for", *flags)["job"]
    shell = user.at_terminal("shell", "--on", job)
    shell.expect_exact(f"({job})")
    shell.sendline("ls; echo $COLOUR; python -c 'import sys; print(sys.prefix)'; exit")
    for text in ("work.py", "teal", "home/host/envs", pexpect.EOF):
        shell.expect(text)
    (tmp_path / "gate").touch()
    assert user.json("result", job)["result"] == "through"
    user.at_terminal("shell", "--on", job).expect("has ended")


def test_a_breakpoint_gives_pdb_on_the_laptop(user):
    terminal = user.write({"main.py": DEBUGGED}).at_terminal("run", "main:run")
    for typed, shown in (("p number * 2", "40"), ("total = 100", ""), ("c", "main.py")):
        terminal.expect_exact("(Pdb) ")
        terminal.sendline(typed)
        terminal.expect_exact(shown)
    terminal.expect_exact("(Pdb) ")
    terminal.sendline("import time; time.sleep(1); print('awake', total)")
    terminal.expect_exact("awake 120")
    terminal.expect_exact("(Pdb) ")
    terminal.sendeof()
    terminal.expect_exact("121")


def test_pdbs_interact_can_be_left_again(user):
    terminal = user.write({"main.py": DEBUGGED}).at_terminal("run", "main:run")
    for prompt, typed in (("(Pdb) ", "interact"), (">>> ", "number * 111"), ("2220", "exit()")):
        terminal.expect_exact(prompt)
        terminal.sendline(typed)
    terminal.expect_exact("(Pdb) ")
    terminal.sendeof()
    terminal.expect(r"(?m)^21\r$")


def test_a_breakpoint_in_a_decorated_call(user):
    script = "import bundler, io, sys\n@bundler.remote\ndef run():\n    x = 1\n    breakpoint()\n    return x\nsys.stdin = io.StringIO('x = 7\\nc\\n')\nprint(run())"
    assert user.script(script).stdout == "7\n"


def test_a_breakpoint_in_a_detached_job_says_so_once_and_goes_on(user):
    job = user.write({"main.py": DEBUGGED}).json("run", "main:run", "--detach")["job"]
    assert user.json("result", job)["result"] == 21
    assert user.bundle("logs", job).stdout.count("breakpoint() at main.py:4 is passed over") == 1


def test_a_forwarded_port_in_a_browser(user):
    server = """
        import http.server
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        open("index.html", "w").write("<h1>from the node</h1>")
        print(server.server_port)
        server.serve_forever()
    """
    job = user.write({"serve.py": server}).json("run", "serve.py", "--detach")["job"]
    try:
        port = eventually(lambda: user.bundle("logs", job).stdout).split()[0]
        assert "cannot be used" in user.refused("forward", job, port)
        assert "not a port" in user.refused("forward", job, "70000")
        fetch = "urlopen(f'http://127.0.0.1:{port}').read()"
        script = f"import bundler\nfrom urllib.request import urlopen\nwith bundler.Job.attach({job!r}).forward({port}) as port: print({fetch})"
        assert "from the node" in user.script(script).stdout
        tunnel = user.start("forward", job, f"{port}:0")
        with browser_page() as page:
            page.goto(tunnel.stdout.readline())
            expect(page.locator("h1")).to_have_text("from the node")
    finally:
        user.bundle("cancel", job)
    assert "has closed" in tunnel.communicate()[1]


def test_jupyterlab_in_a_browser(user, tmp_path):
    user.write({"model.py": "import attr\nANSWER = attr.make_class('A', ['x'])(6 * 7)"})
    with user.start("notebook") as notebook:
        try:
            url = notebook.stdout.readline().strip()
            assert url, notebook.stderr.read()
            with browser_page() as page:
                page.set_default_timeout(120_000)
                assert page.request.get(url.partition("lab?")[0] + "api/contents").status == 403
                page.goto(url)
                page.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
                page.get_by_text("| Idle").wait_for()
                page.locator(".jp-Cell .cm-content").fill("import model; model.ANSWER")
                page.keyboard.press("Shift+Enter")
                page.get_by_text("A(x=42)").wait_for()
        finally:
            notebook.send_signal(signal.SIGINT)
        read_until(notebook.stderr, "Untitled.ipynb")
    token = url.rpartition("=")[2].encode()
    stored = (p for name in ("host/runs", "state") for p in (tmp_path / "home" / name).rglob("*"))
    assert [path for path in stored if path.is_file() and token in path.read_bytes()] == []
