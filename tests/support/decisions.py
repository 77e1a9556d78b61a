"""Write decisions files, and read a run's file lists."""

from pathlib import Path


def read_file_list(run, stem):
    """Return the lines of the file `stem`.txt in `run`, such as kept.txt."""
    return Path(run, f"{stem}.txt").read_text().splitlines()


def write_decisions_file(*lines, header="file,action,label", encoding="utf-8"):
    Path("decisions.csv").write_text("\r\n".join([header, *lines, ""]), encoding=encoding, newline="")
    return "decisions.csv"
