"""Logging in to a real sshd."""

import random
import shutil
import signal
import subprocess
import sys

import pexpect
import pytest

from bundler.config.clusters import Address
from bundler.transport.ssh.settings import read_settings
from tests.support.user import eventually, read_until

pytestmark = pytest.mark.own_login


@pytest.fixture
def ssh_config(lab, laptop, tmp_path):
    """Writes the user's ssh_config. By default the host is known, and no key is given."""
    shutil.copy(lab.folder / "etc/known_hosts", tmp_path / "known hosts")

    def write(text="", **settings):
        defaults = f'Host *\nUser alice\nIdentityFile {tmp_path}/none\nUserKnownHostsFile "{tmp_path}/known hosts"\n'
        (tmp_path / "ssh_config").write_text(f"{text}\n{defaults}")
        lab.configure(laptop, ssh_config=f"'{tmp_path}/ssh_config'", **settings)

    return write


@pytest.fixture
def key(lab):
    return lab.folder / "etc/client_key"


def ships(laptop, *flags, env=None):
    return laptop.bundle("ship", "work:echo", "--arg", "value=1", *flags, env=env).stdout == "1\n"


def refusal(laptop, *flags, env=None):
    return laptop.refused("ship", "work:echo", *flags, expect=3, env=env)


def on_a_terminal(laptop, dialogue):
    command, *arguments = laptop.argv("ship", "work:echo", "--arg", "value=12345678")
    terminal = pexpect.spawn(command, arguments, cwd=laptop.folder, timeout=120, encoding="utf-8")
    for question, answer in dialogue:
        terminal.expect(question)
        terminal.sendline(answer)
    shown = terminal.read()
    assert terminal.wait() == 0, shown
    assert "12345678" in shown
    return shown


@pytest.fixture
def logins(lab):
    """Counts those of this test."""
    log = lab.folder / "log/sshd.log"
    before = log.read_text().count("Accepted ")
    return lambda: log.read_text().count("Accepted ") - before


def servers(laptop):
    """The ids of the processes that keep this test's logins."""
    find = 'cd /proc; for p in [0-9]*; do grep -qa "ssh[.]server" $p/cmdline && grep -qaF "$BUNDLE_HOME" $p/environ && echo $p; done; true'
    return laptop.execute([*laptop.prefix, "sh", "-c", find]).stdout.split()


@pytest.mark.parametrize("client", ["paramiko", "openssh"])
def test_one_login_serves_many_commands(lab, laptop, logins, client):
    assert ships(lab.configure(laptop, ssh=f"'{client}'"))
    assert laptop.json("jobs")
    assert "work.py is being imported" in laptop.bundle("logs").stdout
    assert logins() == 1


def test_a_build_that_is_refused_logs_in_nowhere_and_spoils_no_kept_login(laptop, logins):
    laptop.refused("ship", "nowhere:run")
    assert logins() == 0
    assert ships(laptop)
    laptop.refused("ship", "nowhere:run")
    assert ships(laptop)
    assert logins() == 1


def test_with_no_kept_login_each_command_logs_in_once(laptop, logins, monkeypatch):
    monkeypatch.setenv("BUNDLE_KEEP_LOGIN", "0")
    assert ships(laptop)
    laptop.bundle("logs")
    assert (logins(), servers(laptop)) == (2, [])
    assert "BUNDLE_KEEP_LOGIN" in laptop.refused("logs", env={"BUNDLE_KEEP_LOGIN": "long"})


def test_an_idle_login_ends(laptop):
    assert ships(laptop, env={"BUNDLE_KEEP_LOGIN": "5s"})
    assert servers(laptop)
    eventually(lambda: not servers(laptop), 30)


def test_a_kept_login_that_is_cut_or_silent_is_replaced(lab, laptop, logins, monkeypatch):
    monkeypatch.setenv("BUNDLE_KEEP_LOGIN", "2m")
    assert ships(laptop)
    cut_connections(lab)
    laptop.bundle("logs")
    [silent] = eventually(lambda: len(found := servers(laptop)) == 1 and found)
    lab.as_root("laptop", "kill", "-STOP", silent)
    laptop.bundle("logs")
    lab.as_root("laptop", "kill", "-CONT", silent)
    eventually(lambda: silent not in servers(laptop), 15)
    laptop.bundle("logs")
    assert logins() == 3


def test_more_sessions_than_sshd_allows_on_one_login(laptop, logins):
    laptop.script("""
        import bundler.transport.connect as connect
        from bundler.config.clusters import find_cluster
        from bundler.config.project import Project
        link = connect.link_to(find_cluster("curnagl", Project.around()).address, {}, None)
        pipes = [link.open("cat") for _ in range(12)]
        for number, pipe in enumerate(pipes):
            pipe.write(b"<%d>" % number)
            said = b""
            while not said.endswith(b"<%d>" % number):
                said += pipe.read(100) or exit("it was closed")
    """)
    assert logins() == 2


def test_a_program_that_forks_and_has_a_default_timeout(laptop):
    said = laptop.script(
        """
        import os, socket, sys
        import bundler
        socket.setdefaulttimeout(0.001)
        job = bundler.ship(bundler.build("os:getuid", python="3.12"))
        if not os.fork():
            sys.exit()
        os.wait()
        print(job.result())
    """,
        env={"BUNDLE_RECONNECT": "0"},
    )
    assert said.stdout == "4201\n"


def test_a_login_is_not_reused_for_another_account(laptop, ssh_config, key):
    laptop.write({"main.py": "import getpass\ndef run(): return getpass.getuser()"})
    for name in ("alice", "zoe"):
        ssh_config(f"User {name}\nIdentityFile {key}")
        assert laptop.json("ship", "main:run")["result"] == name


def test_a_password_from_dot_env_and_a_wrong_one(lab, laptop, ssh_config):
    ssh_config("User nobody")
    laptop.write(
        {".env": f"CURNAGL_USERNAME=alice\r\nexport CURNAGL_PASSWORD='{lab.password}'\r\n"}
    )
    assert ships(laptop)
    assert laptop.json("status")["state"] == "succeeded"
    message = refusal(laptop, env={"CURNAGL_PASSWORD": "wrong guess", "BUNDLE_HOME": "other"})
    assert "refused the login of alice; tried the password" in message
    assert "wrong guess" not in message


def test_a_key_in_the_agent(laptop, ssh_config, key):
    ssh_config()
    laptop.prefix += ["ssh-agent", "sh", "-c", f'ssh-add -q {key} && exec "$@"', "-"]
    assert ships(laptop)


def test_the_agent_that_ssh_config_names(laptop, ssh_config, key, tmp_path):
    ssh_config(f"IdentityAgent {tmp_path}/a")
    add = f'ssh-add -q {key} && unset SSH_AUTH_SOCK && exec "$@"'
    laptop.prefix += ["ssh-agent", "-a", f"{tmp_path}/a", "sh", "-c", add, "-"]
    assert ships(laptop)


def test_an_encrypted_key_asks_for_its_passphrase(laptop, ssh_config, key, tmp_path):
    locked = shutil.copy(key, tmp_path / "locked")
    subprocess.run(["ssh-keygen", "-q", "-p", "-N", "open sesame", "-f", locked], check=True)
    ssh_config(f"IdentityFile {locked}")
    assert "no terminal" in refusal(laptop)
    assert "sesame" not in on_a_terminal(laptop, [("Passphrase", "open sesame")])


def test_a_key_and_then_a_question(lab, laptop, ssh_config, key):
    ssh_config(f"IdentityFile {key}\nPort 2202\nHostKeyAlias login")
    assert "no terminal" in refusal(laptop)
    assert "horse" not in on_a_terminal(laptop, [("Password:", lab.password)])
    assert ships(laptop)  # Nobody is asked again.


def test_an_unknown_host_key_is_refused_or_asked_about(laptop, ssh_config, key, tmp_path):
    ssh_config(f"IdentityFile {key}")
    (tmp_path / "known hosts").write_text("@cert-authority *.example ssh-ed25519 AAAA\nnonsense")
    assert "not in known_hosts" in refusal(laptop)
    on_a_terminal(laptop, [("Trust it", "y")])
    assert ships(laptop, env={"BUNDLE_KEEP_LOGIN": "0"})


def test_a_changed_host_key_is_always_refused(lab, laptop, ssh_config, key, tmp_path):
    ssh_config(f"IdentityFile {key}\nStrictHostKeyChecking no")
    (tmp_path / "known hosts").write_text(f"log* {key.with_suffix('.pub').read_text()}")
    assert "has changed" in refusal(laptop)


@pytest.mark.parametrize("way", ["ProxyJump login", "ProxyCommand nc login %p"])
def test_an_included_alias_behind_a_proxy_with_a_hashed_key(laptop, ssh_config, key, tmp_path, way):
    subprocess.run(
        ["ssh-keygen", "-H", "-f", tmp_path / "known hosts"], check=True, capture_output=True
    )
    # Only from the login node is `localhost` the login node.
    alias = "Host hpc\nHostName localhost\nUser zoe\nPort 22\nHostKeyAlias login"
    (tmp_path / "more").write_text(f"{alias}\n{way}\n")
    ssh_config(f"Include {tmp_path}/more\nHost *\nIdentityFile {key}", host="'hpc'")
    laptop.write({"main.py": "import getpass\ndef run(): return getpass.getuser()"})
    assert laptop.json("ship", "main:run")["result"] == "zoe"
    ours = read_settings(Address("curnagl", "hpc", ssh_config=f"{tmp_path}/ssh_config"))
    theirs = laptop.execute(["ssh", "-G", "-F", tmp_path / "ssh_config", "hpc"]).stdout.splitlines()
    assert {f"hostname {ours.host}", f"user {ours.user}", f"port {ours.port}"} <= set(theirs)


@pytest.mark.parametrize("name", ["tess", "zoe"])
def test_tcsh_and_zsh(lab, laptop, name):
    assert ships(lab.configure(laptop, user=f"'{name}'"))


def test_a_host_with_no_scheduler_set_is_found_to_run_slurm(lab, laptop):
    profile = f"host = 'alice@login:22'\nssh_config = '{lab.folder}/etc/ssh_config'\nfind_links = ['{lab.wheels}']"
    laptop.write(
        {"pyproject.toml": f"[tool.bundle.clusters.plain]\n{profile}\npython = '{lab.python}'"}
    )
    assert "Slurm job" in laptop.bundle("ship", "work:echo", "--cluster", "plain").stderr


def test_a_host_that_is_not_there(laptop):
    assert "did you mean 'curnagl'?" in refusal(laptop, "--cluster", "curnagel")
    assert "Connection refused" in refusal(laptop, "--cluster", "login:2")


def cut_connections(lab):
    """Fails only if it cuts none, since a connection may end by itself once it is listed."""
    listed = "$(ps -u alice -o pid=,comm= | awk '$2 == \"sshd\" {print $1}')"
    script = f'for pid in {listed}; do kill $pid && cut=1; done; [ -n "$cut" ]'
    subprocess.run(lab.command("on", "login", "sh", "-c", script), check=True)


def test_a_download_that_is_cut_resumes_and_shows_no_partial_file(lab, laptop, logins):
    main = (
        "import random\ndef run(): open('big', 'wb').write(random.Random(0).randbytes(200 << 20))"
    )
    laptop.write({"main.py": main}).bundle("ship", "main:run")
    pulling = laptop.start("pull")
    partial = ".bundle-partial *"
    eventually(lambda: any(f.stat().st_size for f in laptop.folder.glob(partial)), pause=0.005)
    pulling.send_signal(signal.SIGSTOP)
    cut_connections(lab)
    assert not (laptop.folder / "big").exists()
    pulling.send_signal(signal.SIGCONT)
    assert pulling.communicate()[0] == "big\n"
    assert logins() == 2
    is_whole = (laptop.folder / "big").read_bytes() == random.Random(0).randbytes(200 << 20)
    assert is_whole


def test_a_lost_connection_leaves_the_job_running(lab, laptop, monkeypatch):
    monkeypatch.setenv("BUNDLE_RECONNECT", "0")
    gate = lab.folder / "home/alice/reconnected"
    shipping = laptop.start("ship", "work:wait_for", "--arg", f"gate={gate}")
    read_until(shipping.stderr, "waiting as")
    cut_connections(lab)
    assert shipping.wait(60) == 3
    assert "goes on" in shipping.stderr.read()
    gate.touch()
    assert laptop.bundle("result").stdout == "through\n"


def test_a_certificate_after_a_key_that_is_refused(lab, laptop, ssh_config, tmp_path):
    for name, kind in (("stranger", "ecdsa"), ("signed", "rsa")):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", tmp_path / name], check=True
        )
    ssh_config(f"IdentityFile {tmp_path}/stranger\nIdentityFile {tmp_path}/signed")
    assert "refused the login" in refusal(laptop)
    sign = ["ssh-keygen", "-q", "-s", lab.folder / "etc/authority_key", "-I", "test", "-n", "alice"]
    subprocess.run([*sign, tmp_path / "signed.pub"], check=True)
    assert ships(laptop)


def test_credentials_as_arguments_come_first(lab, laptop, ssh_config):
    ssh_config()
    ship = f"bundler.ship(bundler.build('os:getuid', python='3.12'), user='zoe', password={lab.password!r})"
    command = [*laptop.prefix, sys.executable, "-c", f"import bundler; print({ship}.result())"]
    assert (
        laptop.execute(command, env={"CURNAGL_USERNAME": "tess", "CURNAGL_PASSWORD": "no"}).stdout
        == "4203\n"
    )


@pytest.mark.parametrize("client", ["paramiko", "openssh"])
def test_commands_that_start_together_share_one_login(lab, laptop, logins, client):
    lab.configure(laptop, ssh=f"'{client}'")
    commands = [laptop.start("gc", "--dry-run") for _ in range(8)]
    assert [(bool(each.communicate()[0]), each.returncode) for each in commands] == [(True, 0)] * 8
    assert logins() == 1


def test_a_command_whose_login_process_is_stopped_reconnects(lab, laptop):
    gate = lab.folder / "home/alice/stopped-login"
    shipping = laptop.start("ship", "work:wait_for", "--arg", f"gate={gate}")
    read_until(shipping.stderr, "waiting as")
    [stopped] = servers(laptop)
    lab.as_root("laptop", "kill", "-STOP", stopped)
    try:
        gate.touch()
        assert shipping.communicate(timeout=120)[0] == "through\n"
    finally:
        lab.as_root("laptop", "kill", "-CONT", stopped)
