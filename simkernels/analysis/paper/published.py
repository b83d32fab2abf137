"""The numbers that the paper prints, a row for each of its rows."""

from collections.abc import Sequence
from typing import NamedTuple, SupportsFloat

from simkernels.analysis.paper.results import Table, compared


class Published(NamedTuple):
    varied: str
    settings: Sequence[float] | Sequence[str]
    headings: Sequence[str]
    spec: str
    rows: Sequence[Sequence[float]]

    def beside(self, rows: Sequence[Sequence[SupportsFloat]]) -> Table:
        """This table with our own rows, which have the same layout."""
        ours, paper = zip(*rows, strict=True), zip(*self.rows, strict=True)
        columns = {
            heading: compared([float(value) for value in own], theirs, self.spec)
            for heading, own, theirs in zip(self.headings, ours, paper, strict=True)
        }
        return Table(self.varied, self.settings, columns)


SIGMAS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.2, 1.6, 2.0)
SEPARATIONS = (1, 2, 4, 6, 8, 10)
DISTANCES = (0.5, 1, 2, 3, 4, 6, 8)
ANGLES = (0, 15, 30, 45, 60, 90)
OVERLAPS = ("concentrated", "distributed")

TABLE_2 = Published(
    "sigma",
    SIGMAS,
    ("variance", "pairwise form", "shifted graph cut", "RBF graph cut"),
    ".2f",
    [
        (9.85, 9.85, 9.85, 9.82),
        (40.94, 40.94, 40.94, 40.31),
        (154.51, 154.51, 154.51, 145.86),
        (642.86, 642.86, 642.86, 511.20),
        (2531.28, 2531.28, 2531.28, 1187.79),
        (5617.50, 5617.50, 5617.50, 1474.99),
        (9858.35, 9858.35, 9858.35, 1550.94),
        (15831.65, 15831.65, 15831.65, 1573.80),
    ],
)
TABLE_3 = Published(
    "sigma",
    SIGMAS,
    ("generalised variance", "LogDet TI", "variance"),
    ".2f",
    [
        (-303.21, -2507.71, 9.89),
        (-233.78, -2366.14, 39.65),
        (-164.16, -1954.84, 159.08),
        (-95.29, -1194.24, 631.07),
        (-26.27, -373.00, 2521.22),
        (14.57, -95.03, 5697.51),
        (42.65, -23.05, 10016.39),
        (65.80, -4.94, 15847.87),
    ],
)
TABLE_5 = Published(
    "class",
    ("head (1000)", "medium (300)", "tail (50)"),
    ("facility location", "graph cut", "LogDet"),
    ".1%",
    [(0.055, 0.915, 0.327), (0.010, 0.082, 0.334), (0.935, 0.002, 0.339)],
)
TABLE_6 = Published(
    "separation",
    SEPARATIONS,
    ("-mean separation", "weighted TI", "GCMI", "TI + GCMI"),
    ",.0f",
    [
        (-79_303, -753_619, 674_315, -79_303),
        (-295_956, -1_299_882, 1_003_926, -295_956),
        (-1_225_091, -2_676_234, 1_451_144, -1_225_091),
        (-2_773_310, -5_041_493, 2_268_183, -2_773_310),
        (-4_906_642, -7_798_381, 2_891_739, -4_906_642),
        (-7_730_433, -11_006_376, 3_275_943, -7_730_433),
    ],
)
TABLE_7 = Published(
    "separation",
    SEPARATIONS,
    ("error",),
    ".1e",
    [(0.0,), (8.7e-11,), (2.3e-10,), (1.4e-9,), (1.9e-9,), (3.7e-9,)],
)
TABLE_8 = Published(
    "distance",
    DISTANCES,
    ("LogDetMI", "Mahalanobis separation"),
    ".3f",
    [
        (-0.270, 0.097),
        (-0.320, 0.307),
        (-0.491, 1.109),
        (-0.719, 2.420),
        (-0.969, 4.241),
        (-1.457, 9.411),
        (-1.887, 16.619),
    ],
)
TABLE_9 = TABLE_8._replace(
    varied="angle",
    settings=ANGLES,
    rows=[
        (-0.673, 2.369),
        (-1.002, 2.818),
        (-1.596, 3.582),
        (-2.072, 3.987),
        (-2.393, 4.178),
        (-2.636, 4.295),
    ],
)
TABLE_10 = Published(
    "overlap",
    OVERLAPS,
    ("GCMI", "FLQMI", "A covered by B", "B covered by A"),
    ".2f",
    [(3384.78, 129.15, 79.39, 49.76), (3384.52, 439.35, 389.58, 49.77)],
)
