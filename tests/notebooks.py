"""Runs a notebook in a real kernel."""

import nbclient
from jupyter_client import AsyncKernelManager


def run_notebook(notebook, folder, monkeypatch):
    """Run it in `folder`, and return its outputs and the text that it printed."""
    monkeypatch.setenv("IPYTHONDIR", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    # A socket's path has a short limit, which one relative to the working directory stays under.
    monkeypatch.chdir(folder)
    kernel = AsyncKernelManager(transport="ipc", ip="kernel", connection_file=str(folder / "kernel.json"))
    nbclient.NotebookClient(notebook, kernel, timeout=480, startup_timeout=240).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return outputs, "".join(output.get("text", "") for output in outputs)
