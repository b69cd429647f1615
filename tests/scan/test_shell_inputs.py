"""The guard cannot see what a shell reads, so the scan must find it, though git ignores it."""

import itertools

import pytest

from bundler.scan.entries.shell_syntax import parse_shell
from tests.support.user import paths

DATA = ("in/a.csv", "in/b.csv", "runs/r1/m.json", "runs/r2/m.json", "list.txt", "s1.dat", "s2.dat")
GROUPS = {
    "in": DATA[:2],
    "runs": DATA[2:4],
    "list": DATA[4:5],
    "seeds": DATA[5:],
    "all": DATA,
    "none": (),
}
# `$I` is a value that only the job knows.
LINES = {
    "in": [
        'F=(in/*); python show.py "${F[$I]}"',
        "set -- in/*.csv; echo $#",
        "python show.py in/?.csv",
        "echo in/[ab].csv",
        "shopt -s extglob\necho in/+(a|b).csv",
        "cd in; for f in *; do echo $f; done",
        "cd in || exit; cp * /tmp",
        'echo "$(cd in && ls)"',
        "mapfile -t F < <(find . -name '*.csv')",
        "grep -r 1 --include='*.csv' .",
        "case $I in 0) cd absent;; 1) cd in;; esac; cat a.csv",
        "A=(absent in); D=${A[$I]}; cd $D; ls",
    ],
    "runs": [
        "D=runs; F=$D/$I/m.json; cat $F",
        "D=runs; F=$D/`hostname`/m.json; cat $F",
        "cd runs/r$I; cat m.json",
        "cd $(printf 'runs/r%d' $I) && python ../../show.py",
    ],
    "list": [
        "a=$(<list.txt)",
        "<list.txt wc -l",
        "while read a; do :; done < <(cat list.txt)",
        'read a <<< "$(cat list.txt)"',
        "cat <<END\n$(cat list.txt)\nEND",
        "cat <<END | cat - list.txt\nEND",
        "f() { cat; } < list.txt; f",
        ": ${X:=list.txt}; cat $X",
        "set -- list.txt; cat $1",
        "cat {list,absent}.txt",
        "cat $I.txt",
        "f() { cat list.txt; }; trap f EXIT",
        "f() { cat $1.txt; }; export -f f; echo list | xargs bash -c 'f $0'",
    ],
    "seeds": [
        "printf '%s\\n' s?.*",
        "for ((i=1; i<3; i++)); do cat s$i.dat; done",
        "i=1; while [ $i -lt 3 ]; do cat s$i.dat; i=$((i+1)); done",
        "i=1; for x in a b; do cat s$i.dat; ((i++)); done",
        "i=1; read i; cat s$i.dat",
        f"for i in {'1 ' * 25} 2; do cat s$i.dat; done",
        "printf -v f 's%d.dat' $I; cat $f",
    ],
    "all": ["F=(*)", "for f in $(ls); do :; done", "ls | wc -l", "cd runs; F=(../*)"],
    "none": [
        "ls; ls -la | head; du -sh * | sort",
        "echo *** start *** | tee log",
        "echo 'in/*' done?",
        "python show.py .[dev] lr=[1,2]",
        "cp -r * /tmp/copy",
        "rm -f *.dat; find . -name '*.csv' -delete",
        "cd /tmp; for f in *; do :; done",
        "mkdir out; cd out; F=(*)",
        "for f in $I/*; do :; done",
        "find $I / -name '*.csv'; cd /tmp; find . -name '*.csv'",
        "cd ../$I; ls",
        "mkdir -p runs/r$I/logs; cd runs/r$I",
        "mkdir -p runs/r$I; cd runs/r$I; python ../../show.py",
    ],
}


@pytest.fixture
def project(user):
    ignored = "in\nruns\n*.txt\n*.dat"
    user.write({**dict.fromkeys(DATA, "1\n"), ".gitignore": ignored, "show.py": "print(1)"})
    return user.commit()


@pytest.mark.parametrize(("group", "line"), [(g, line) for g in LINES for line in LINES[g]])
def test_what_a_script_reads_travels_and_no_more(project, group, line):
    manifest = project.write({"job.sh": line}).command_manifest("job.sh")
    assert paths(manifest) & set(DATA) == set(GROUPS[group])


def test_a_word_of_several_parts_is_never_split():
    parts = ("$A", "${B}", "$1", "$@", '"$C"', "'q'", "$(d)", "`d`", "/", ".", "x")
    for word in map("".join, itertools.product(parts, repeat=4)):
        if "``" not in word:
            _, root = parse_shell(f"cat {word}".encode())
            assert len(root.children[0].children) == 2, word


def test_the_job_prints_what_bash_prints_at_home(project):
    script = """
        show() { cat runs/r$1/m.json; }
        export -f show
        bash -c 'show 2'
        files=(in/*)
        echo ${files[1]} $(<list.txt)
    """
    at_home = project.write({"job.sh": script}).execute(["bash", "job.sh"]).stdout
    assert project.output_of("job.sh") == at_home == "1\nin/b.csv 1\n"
