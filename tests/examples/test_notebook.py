"""examples/quickstart.ipynb runs in a real Jupyter kernel, and its models learn."""

import json
import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from support import ROOT

_RESULTS = """
exported_labels = [result["label"] for result in pipeline(texts)]
Path("results.json").write_text(json.dumps([pretraining.metrics, scores, predictions, exported_labels]))
"""


def test_the_quickstart_pretrains_plots_fine_tunes_and_exports(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel then draws plots into the notebook
    notebook = nbformat.read(ROOT / "examples/quickstart.ipynb", as_version=4)
    nbformat.validate(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell(_RESULTS))
    NotebookClient(notebook, timeout=600, startup_timeout=300).execute()  # which replaces the stored outputs

    metrics, scores, predictions, exported_labels = json.loads(Path("results.json").read_text())
    losses = [row["loss"] for row in metrics if row["split"] == "train"]
    assert losses[-1] < losses[0] - 1.5
    assert scores["accuracy"] > 60  # the commonest of the four labels gives about 35
    assert exported_labels == [prediction["label"] for prediction in predictions]
    assert len(set(exported_labels)) > 2

    def outputs(code):
        (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and code in cell.source)
        return cell.outputs

    training = outputs("pretraining = lmkit.train")
    (bar,) = (output.data["text/plain"] for output in training if output.output_type == "display_data")
    assert re.match(r"█+ (\d+)/\1 epoch \d+, loss [\d.]+, [\d,]+ tokens/s", bar)  # one bar, redrawn until it is full
    printed = "".join(output.get("text", "") for output in training)
    assert "parameters. Training on" in printed and "train | update 50 |" in printed
    assert any("image/png" in output.get("data", {}) for output in outputs("plt.show()"))
