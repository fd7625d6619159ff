"""Task graphs in the form that examples/task_graph reads. Each is the same every time."""

from random import Random


def graph(parents):
    random = Random(len(parents))
    tasks = [
        {"id": name, "parents": each, "seconds": random.uniform(0, 90)} for name, each in parents.items()
    ]
    return {"tasks": tasks}


def layers(*widths):
    """Each task follows up to three of the layer before."""
    random, parents, above = Random(1), {}, []
    for depth, width in enumerate(widths):
        layer = [f"stage{depth}_task{n:04}" for n in range(width)]
        parents |= {name: random.sample(above, min(3, len(above))) for name in layer}
        above = layer
    return graph(parents)


def fan():
    parts = [f"part-{n}" for n in range(200)]
    return graph({"split": [], **{part: ["split"] for part in parts}, "merge": parts})


def tangle():
    """Edges skip levels, children come before their parents, and some ids need quoting."""
    random = Random(2)
    names = ["a b", "a.b", 'say "é"', "0", *(f"t{n}" for n in range(80))]
    parents = {name: random.sample(names[:n], min(n, random.randrange(5))) for n, name in enumerate(names)}
    return graph(dict(reversed(parents.items())))


SHAPES = {"fan": fan, "layers": lambda: layers(*[6] * 20), "tangle": tangle}
