import json

import pytest

from bundler.scan.entries.notebook import without_outputs


def notebook(*sources, **of_cells):
    empty = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**empty, "id": f"c{n}", "source": s, **of_cells} for n, s in enumerate(sources)]
    return {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 5}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_all_that_a_run_left_in_a_notebook_is_stripped(encoding):
    printed = [{"output_type": "stream", "name": "stdout", "text": "private"}]
    ran = notebook("print('é')", outputs=printed, execution_count=3, metadata={"execution": {}})
    ran["metadata"]["widgets"] = {"state": "private"}
    stripped = without_outputs(json.dumps(ran, ensure_ascii=False).encode(encoding))
    assert json.loads(stripped.decode()) == notebook("print('é')")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"cells": 3}', b"\xff"])
def test_what_is_no_notebook_is_left_as_it_is(content):
    assert without_outputs(content) == content
