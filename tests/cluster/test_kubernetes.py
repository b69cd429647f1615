import json

import pexpect
import pytest

from tests.backends.conformance import SLEEPER, Conformance
from tests.support.tidying import assert_tidies_after_the_command_has_ended
from tests.support.user import eventually, read_until

pytest_plugins = ["tests.backends.kube.fixtures"]

HOG = "import time\ndef run():\n    held = b'x' * (300 << 20)\n    time.sleep(2)\n"


class TestKubernetes(Conformance):
    backend = "kubernetes"

    @pytest.fixture
    def site(self, kube, equipped):
        return kube.configure(equipped, "kubernetes")

    def test_an_ended_job_leaves_its_result_and_no_object(self, kube, site):
        kube.configure(site, "kubernetes", profile="teardown = ['sleep 1', 'echo torn down']")
        job = site.json("ship", "work:write_files")["job"]
        eventually(lambda: not kube.of_job(job), pause=0.5)
        assert "torn down" in site.bundle("logs", job).stdout
        site.bundle("pull", job)
        assert (site.folder / "out/it's a $file.txt").read_text() == job

    def test_the_daily_clean_up_runs_in_the_files_pod_and_leaves_no_zombie(self, site):
        assert_tidies_after_the_command_has_ended(site)
        script = """
            from bundler.jobs.site import Site
            from bundler.transport.base import Command
            print(Site.named(None).host.run(Command(("sh", "-c", "cat /proc/[0-9]*/stat"))).output)
        """
        eventually(lambda: ") Z " not in site.script(script).stdout)

    def test_an_image_that_cannot_be_pulled_is_named_also_later(self, kube, site):
        job = site.json("ship", "work:echo", "--image", "example.org/missing:1", expect=3)
        assert "the image example.org/missing:1 cannot be pulled" in job["error"]["message"]
        eventually(lambda: not kube.of_job(job["job"]), pause=0.5)
        assert site.json("result", job["job"], expect=3)["error"] == job["error"]

    def test_a_throttled_map_does_not_wait_behind_a_pull_failure(self, site):
        script = """
            import bundler

            for job in bundler.remote(lambda x: x, image="missing").map([1, 2], throttle=1).jobs:
                try:
                    job.result()
                except bundler.BundleError as error:
                    print("cannot be pulled" in error.message)
        """
        assert site.script(script).stdout == "True\nTrue\n"

    def test_an_unschedulable_pod_says_why_and_can_be_cancelled(self, kube, site):
        job = site.json("ship", "work:echo", "--gpus", 3, "--detach")["job"]
        said = eventually(
            lambda: "unschedulable" in (out := site.bundle("status", job).stdout) and out
        )
        assert "2 Insufficient nvidia.com/gpu" in said
        assert site.json("cancel", job)["state"] == "cancelled"
        assert not kube.of_job(job)

    def test_a_pod_over_its_memory_is_named_and_can_be_retried(self, site):
        site.write({"main.py": HOG})
        job = site.json("ship", "main:run", "--mem", "200M", expect=3)
        assert job["state"] == "out_of_memory"
        assert "at 200Mi" in job["error"]["message"]
        assert site.json("retry", job["job"], "--mem", "1G")["state"] == "succeeded"

    def test_secrets_reach_the_function_and_no_object(self, kube, site):
        kube.kubectl("create", "secret", "generic", "hub", "--from-literal=HUB=from-the-cluster")
        kube.configure(site, "kubernetes", "secrets = ['hub']")
        site.write({".env": "MINE=from-the-laptop"})
        site.write({"main.py": "import os, time\ndef run(): time.sleep(2); return os.environ['HUB'], os.environ['MINE'], os.environ['TEXT']"})  # fmt: skip
        flags = ("--secret", "MINE", "--setenv", "TEXT=$(HUB) $$", "--detach")
        job = site.json("ship", "main:run", *flags)["job"]
        objects = json.dumps(kube.of_job(job))
        assert site.json("result", job)["result"] == [
            "from-the-cluster",
            "from-the-laptop",
            "$(HUB) $$",
        ]
        assert "secretRef" in objects
        assert "from-the" not in objects + (kube.volume / f".bundle/runs/{job}/job.sh").read_text()
        assert not (kube.volume / f".bundle/runs/{job}/secrets.json").exists()

    def test_a_pod_gets_its_node_gpus_and_volumes(self, kube, site):
        (kube.add_volume("corpus") / "a.txt").write_text("words")
        backend = "volumes = {corpus = '/data'}\ntolerations = ['gpu=yes:NoSchedule', 'spot']"
        kube.configure(site, "kubernetes", backend, "root = '~/a $(HOME) $$ b'")
        flags = ("--gpus", 2, "--constraint", "pool=of-node2", "--mount", "in=/data")
        job = site.json("ship", "work:read", "--arg", "path=in/a.txt", *flags)
        assert job["result"] == "words"
        events = kube.get("events", "--field-selector=reason=Scheduled")
        [said] = [event["message"] for event in events if job["job"] in event["message"]]
        assert said.endswith("to node2")

    def test_an_evicted_pod_is_replaced_if_retries_are_allowed(self, kube, site):
        site.write({"main.py": "import time, bundler\ndef run():\n    print('asleep')\n    time.sleep(600 * (not bundler.context().attempt))\n    return bundler.context().attempt"})  # fmt: skip
        job = site.json("ship", "main:run", "--retries", 1, "--detach")["job"]
        eventually(lambda: "asleep" in site.bundle("logs", job).stdout, pause=0.5)
        [name] = [pod["metadata"]["name"] for pod in kube.of_job(job, "pods")]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{kube.namespace}/pods/{name}/eviction"
        kube.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))
        assert site.json("result", job)["result"] == 1

    def test_a_pod_that_is_deleted_before_it_starts_is_lost(self, kube, site):
        job = site.json("ship", "work:echo", "--gpus", 3, "--detach")["job"]
        [pod] = eventually(lambda: kube.of_job(job, "pods"), pause=0.5)
        kube.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        assert site.json("result", job, expect=3)["state"] == "lost"

    def test_a_deadline_that_the_cluster_sets_is_named_also_later(self, kube, site):
        site.write({"main.py": SLEEPER})
        job = site.json("ship", "main:run", "--detach")["job"]
        eventually(lambda: "asleep" in site.bundle("logs", job).stdout, pause=0.5)
        patch = '--patch={"spec": {"activeDeadlineSeconds": 1}}'
        kube.kubectl("patch", "job", f"bundle-{job}-0-0", patch)
        for _ in range(2):
            ended = site.json("result", job, expect=3)
            assert ended["state"] == "timeout"
            assert "deadline" in ended["error"]["message"]

    def test_a_waiting_job_has_no_pod_and_is_found_in_another_context(self, kube, site):
        site.write({"main.py": SLEEPER})
        first = site.json("ship", "main:run", "--detach")["job"]
        done = site.bundle("ship", "work:echo", "--after", first, "--detach", "--json")
        assert "cannot start one job after another by itself" in done.stderr
        second = json.loads(done.stdout)["job"]
        site.execute([*site.prefix, "kubectl", "config", "set-context", "lab", "--namespace=other"])
        assert f"it waits for job {first}" in site.bundle("status", second).stdout
        assert not kube.of_job(second, "pods")
        site.bundle("cancel", first)
        assert site.json("result", second, expect=3)["state"] == "cancelled"

    def test_losing_the_files_pod_loses_no_job(self, kube, site):
        ship = site.start("ship", "work:wait_for", "--arg", "gate=/bundle/gate")
        read_until(ship.stderr, "waiting as")
        kube.kubectl("delete", "jobs", "--selector=function-bundler/files")
        read_until(ship.stderr, "reconnecting")
        (kube.volume / "gate").touch()
        assert "through" in ship.communicate()[0]

    def test_a_shell_is_in_the_jobs_pod(self, site):
        program, *arguments = site.argv("shell", "work:echo")
        shell = pexpect.spawn(program, arguments, cwd=site.folder, encoding="utf-8", timeout=120)
        shell.expect(r"[#$] ")
        shell.sendline('echo "on $(cat /proc/sys/kernel/hostname)"; exit 7')
        shell.expect(r"on bundle-\w{8}-0-0-0")
        shell.expect(pexpect.EOF)
        assert shell.wait() == 7

    @pytest.mark.parametrize(
        ("backend", "words"),
        [
            ("volume = 'absent'", "has no volume claim 'absent'"),
            ("node_selector = {pool = 'none'}\nstart_within = '2s'", "didn't match Pod's node affinity/selector"),
            ("namespace = 'default'", "ask for the `edit` role"),
        ],
    )  # fmt: skip
    def test_what_keeps_files_from_moving_is_named(self, kube, site, backend, words):
        kube.configure(site, "kubernetes", backend)
        assert words in site.refused("ship", "work:echo", expect=3)
        eventually(lambda: not kube.get("pods", "--field-selector=status.phase=Pending"), pause=0.5)

    def test_run_as_user_satisfies_a_restricted_namespace(self, kube, site):
        label = "pod-security.kubernetes.io/enforce"
        kube.kubectl("label", "namespace", kube.namespace, f"{label}=restricted")
        try:
            kube.configure(site, "kubernetes", "image = 'another'")
            assert "violates PodSecurity" in site.refused("ship", "work:echo", expect=3)
            kube.configure(site, "kubernetes", "run_as_user = 1000")
            assert site.json("ship", "work:echo")["state"] == "succeeded"
        finally:
            kube.kubectl("label", "namespace", kube.namespace, f"{label}-")
