"""What every back end must do, or refuse by name.

A back end's test module subclasses `Conformance`, and gives it a `site` fixture: a user whose
project is a copy of fixtures/jobs, and whose default cluster is that back end.
"""

import pytest

from bundler.backends.registry import backend_type
from tests.support.user import eventually

SLEEPER = "import time\ndef run():\n    print('asleep')\n    time.sleep(600)\n"


class Conformance:
    backend: str
    flags = ()  # That every job there needs.
    resumes = True
    time_limit = "4s"  # The shortest that it enforces.

    @pytest.fixture
    def refuses(self):
        return backend_type(self.backend).scheduler_type.capabilities.refuses

    def test_a_result_and_its_log(self, site):
        text = 'it\'s "$HOME" `id` %j é'
        job = site.json("ship", "work:echo", "--arg", f"label={text}", *self.flags)
        assert job["result"] == [None, text]
        assert "work.py is being imported" in site.bundle("logs", job["job"]).stdout
        assert site.json("result", job["job"])["result"] == [None, text]

    def test_an_exception(self, site):
        error = site.json("ship", "work:fail", *self.flags, expect=1)["error"]
        assert (error["type"], error["message"]) == ("work.Diverged", "the loss is inf")

    def test_cancel(self, site):
        site.write({"main.py": SLEEPER})
        job = site.json("ship", "main:run", "--detach", *self.flags)["job"]
        eventually(lambda: "asleep" in site.bundle("logs", job).stdout, pause=0.5)
        assert site.json("status", job)["state"] == "running"
        assert site.json("cancel", job)["state"] == "cancelled"
        assert site.json("result", job, expect=3)["state"] == "cancelled"

    def test_a_time_limit(self, site):
        site.write({"main.py": SLEEPER})
        job = site.json("ship", "main:run", "--time", self.time_limit, *self.flags, expect=3)
        assert job["state"] == "timeout"

    def test_a_dependency(self, site, refuses):
        site.write(
            {"main.py": "import time\ndef run(wait=0): time.sleep(wait); return time.time()"}
        )
        first = site.json("ship", "main:run", "--arg", "wait=4", "--detach", *self.flags)["job"]
        if "after" in refuses:
            assert "--after" in site.refused("ship", "main:run", "--after", first, *self.flags)
            site.bundle("cancel", first)
            return
        second = site.json("ship", "main:run", "--after", first, *self.flags)
        assert second["result"] > site.json("result", first)["result"]

    def test_metrics_and_resuming(self, site):
        count = 'echo . >> steps; echo "{\\"steps\\": $(wc -l < steps)}" > m.json'
        site.write({"count.sh": count})
        first = site.json("ship", "count.sh", "--metrics", "m.json", *self.flags)
        assert first["metrics"] == {"steps": 1}
        if self.resumes:
            assert site.json("ship", "--resume", first["job"])["metrics"] == {"steps": 2}
        else:
            assert "--resume" in site.refused("ship", "--resume", first["job"])

    def test_a_map(self, site, refuses):
        script = """
            import bundler

            @bundler.remote
            def invert(x):
                return 1 / x

            for job in invert.map([1, 2, 0, 4], calls_per_job=2, throttle=1).jobs:
                try:
                    print(job.result())
                except ZeroDivisionError:
                    print("failed alone")
        """
        if "map" in refuses:
            assert "has no maps" in site.script(script, expect=1).stderr
        else:
            assert site.script(script).stdout == "1.0\n0.5\nfailed alone\n0.25\n"

    def test_ray_across_nodes(self, site, refuses):
        arguments = ("ship", "with_ray:resources", "--nodes", 2, *self.flags)
        if "nodes" in refuses:
            assert "--nodes" in site.refused(*arguments)
        else:
            assert site.json(*arguments, "--cpus", 1)["result"]["CPU"] == 2
