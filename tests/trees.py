"""Folders as people have them. Where no pixel is read, the files are empty."""

from pathlib import Path

from bicrcl.data.datasets import read_dataset


def write(root, *patterns):
    """Each with every class for {c}, every part for {p} and two numbers for {n}."""
    files = {
        root / pattern.format(c=c, p=p, n=f"{p[:2]}{c[0]}{n}", i=n)
        for pattern in patterns
        for c in ("cyst", "solid")
        for p in ("train", "test")
        for n in (1, 2)
    }
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    return sorted(map(str, files))


def classes(root, **options):
    return {name: part.classes for name, part in read_dataset(root, **options).parts.items()}


def tree(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for name in ("1.png", "2.png"):
            (root / folder / name).write_text(f"{Path(folder).name}{name}")
    return root
