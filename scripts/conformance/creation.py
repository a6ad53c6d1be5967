"""Ops that make tensors from numbers, with NumPy as the reference."""

import random
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike

import cases
from cases import Case


def made(op: str, array: ArrayLike, dtype: str, **args: object) -> Case:
    want = torch.from_numpy(np.array(array)).to(cases.DTYPES[dtype])
    return {"op": op, "args": args | {"dtype": dtype}, "out": [cases.expect(want, "elementwise")]}


def generate() -> Iterator[Case]:
    for start, end, step in ((0, 5, 1), (5, -4, -2), (3, 3, 1), (0, random.randint(20, 90), 7)):
        for dtype in ("i64", "i32", "f32"):
            yield made(
                "arange", np.arange(start, end, step), dtype, start=start, end=end, step=step
            )
    for dtype in ("f64", "f32"):
        yield made("arange", np.arange(0.0, 1.0, 0.1), dtype, start=0.0, end=1.0, step=0.1)
        for steps in (0, 1, 2, random.randint(5, 40)):
            for endpoint in (True, False):
                args = {"start": 0.5, "end": 4.0, "steps": steps, "endpoint": endpoint}
                yield made("linspace", np.linspace(0.5, 4.0, steps, endpoint), dtype, **args)
                yield made("geomspace", np.geomspace(0.5, 4.0, steps, endpoint), dtype, **args)
                yield made(
                    "logspace", np.logspace(0.5, 4.0, steps, endpoint, 2.0), dtype, **args, base=2.0
                )
        yield made(
            "geomspace",
            np.geomspace(-1.0, -1000.0, 4),
            dtype,
            start=-1.0,
            end=-1000.0,
            steps=4,
            endpoint=True,
        )
    for rows, cols, k in ((3, 3, 0), (2, 5, 1), (5, 2, -2), (3, 3, 7), (0, 3, 0)):
        for dtype in ("f32", "i64", "bool"):
            yield made("eye", np.eye(rows, cols, k), dtype, rows=rows, cols=cols, diagonal=k)
            yield made("tri", np.tri(rows, cols, k), dtype, rows=rows, cols=cols, diagonal=k)
