import json

HIDES = """
    import glob, os, subprocess, sys, time
    def run(seconds=0):
        __import__("lmay"[::-1])
        for name in glob.glob("sdrahs"[::-1] + "/*/*")[:9]:
            open(name).close()
        open("nib.a"[::-1]).close()
        open("tuo"[::-1], "w").close()
        open("tuo"[::-1]).close()
        subprocess.run(["eurt"[::-1]])
        print("ok")
        time.sleep(seconds)
    if __name__ == "__main__":
        run(int(sys.argv[1]))
"""
DATA = {f"shards/{a}/{b}.bin": "" for a in "abc" for b in range(3)} | {
    "a.bin": "",
    ".gitignore": "*.bin\nout",
}


def test_it_shows_what_a_build_would_miss_and_writes_it_down(user):
    user.write(
        {
            **DATA,
            "main.py": HIDES,
            "pyproject.toml": "# Ours.\n[tool.bundle]\nrequire = ['attrs']  # Why.\n",
        }
    )
    done = user.bundle("trace", "main.py", "--for", "5s", "--write", "--", "600")
    assert done.stdout.split("\n")[1:] == [
        "  --include a.bin",
        "  --include shards",
        "  --require PyYAML",
        "",
    ]
    assert "was stopped after 5s" in done.stderr
    assert "it starts true" in done.stderr
    written = (user.folder / "pyproject.toml").read_text()
    assert written.startswith("""# Ours.\n[tool.bundle]\nrequire = ['attrs', "PyYAML"]  # Why.\n""")
    assert user.output_of("python", "main.py", "0") == "ok\n"
    assert "has all that it used" in user.bundle("trace", "--", "python", "main.py", "0").stdout


def test_a_function_that_reads_a_secret_and_fails(user):
    main = "def run(name):\n    open('kot.fh'[::-1]); __import__(name); raise ValueError"
    user.write({"main.py": main, "hf.tok": "hf_" + "a" * 34})
    done = user.bundle(
        "trace",
        "main:run",
        "--arg",
        "name=attrs",
        "--scope",
        "minimal",
        "--json",
        "--write",
        expect=1,
    )
    found = json.loads(done.stdout)
    assert (found["include"], found["require"], found["secrets"]) == ([], ["attrs"], ["hf.tok"])
    assert "it fails here too" in done.stderr
    assert (user.folder / "pyproject.toml").read_text() == '[tool.bundle]\nrequire = ["attrs"]\n'
