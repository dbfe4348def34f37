"""Digits as a pointer draws them. A model wrote the paths, and chance distorts them; no person drew them."""

import numpy as np
from scipy import interpolate

# On a grid of 10 by 10, from the top left. A semicolon lifts the pen, and a bar is a corner.
_PATHS = {
    0: ["5,0 2,2 1,6 4,10 7,8 8,4 5,0", "6,0 3,1 2,5 3,9 6,10 8,6 7,1 4,1"],
    1: ["5,0 5,5 5,10", "3,3 6,0 | 6,0 6,10", "6,0 5,5 4,10"],
    2: ["2,2 5,0 8,2 6,6 2,10 | 2,10 9,10", "2,3 4,0 7,1 7,4 4,8 2,10 | 2,10 5,9 8,10"],
    3: ["2,1 5,0 7,2 4,5 | 4,5 8,7 6,10 2,9", "2,0 7,0 | 7,0 4,4 | 4,4 8,6 6,10 2,9"],
    4: ["6,0 1,7 | 1,7 9,7 ; 6,0 6,10", "3,0 2,6 | 2,6 8,6 ; 7,1 6,10", "5,0 1,6 | 1,6 9,6 ; 6,4 6,10"],
    5: ["8,0 3,0 | 3,0 2,4 | 2,4 6,4 8,7 5,10 2,9", "3,0 3,5 | 3,5 6,4 8,7 6,10 2,10 ; 3,0 8,0"],
    6: ["7,0 3,3 2,7 5,10 8,8 6,5 2,7", "5,0 3,4 2,8 5,10 8,8 6,6 3,8"],
    7: ["1,0 8,0 | 8,0 4,10", "2,0 8,0 | 8,0 6,5 4,10 ; 3,5 9,5", "2,1 8,0 | 8,0 6,5 5,10"],
    8: ["7,1 5,0 2,2 5,5 8,8 5,10 2,8 5,5 7,2 7,1", "5,0 3,2 5,4 7,2 5,0 ; 5,4 2,7 5,10 8,7 5,4"],
    9: ["8,1 5,0 2,2 4,5 8,3 | 8,1 8,5 7,10", "8,2 5,0 2,2 4,5 8,3 | 8,2 8,6 6,10 2,9"],
}


def drawings(each, seed=0):
    """Pairs of a digit and its strokes, in the unit square, at many sizes and places."""
    chance = np.random.default_rng(seed)
    return [
        (digit, _drawn(paths[number % len(paths)], chance))
        for number in range(each)
        for digit, paths in _PATHS.items()
    ]


def _drawn(path, chance):
    size, lean = chance.uniform(0.035, 0.07), chance.uniform(-0.25, 0.1)
    matrix = size * np.array([[chance.uniform(0.75, 1.15), chance.uniform(-0.08, 0.08)], [lean, 1]])
    middle, wobble = chance.uniform(0.44, 0.56, 2), chance.normal(0, 0.3, (11, 11, 2))

    def curve(text):
        x, y = np.array([point.split(",") for point in text.split()], int).T
        points = np.stack([x, y], axis=1) + wobble[x, y]
        spline = interpolate.CubicSpline(np.arange(len(points)), points, bc_type="natural")
        return spline(np.linspace(0, len(points) - 1, 4 * len(points)))

    strokes = (np.concatenate([curve(part) for part in stroke.split("|")]) for stroke in path.split(";"))
    return [((stroke - 5) @ matrix + middle).tolist() for stroke in strokes]
