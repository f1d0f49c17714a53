"""What students might write: two other right answers to each exercise, and at least three wrong ones."""

RIGHT = {  # the body that replaces the stub
    "runs": (
        "from itertools import groupby\nn = [len(list(g)) for _, g in groupby(signal)]\n"
        "return zip(np.cumsum([0] + n[:-1]), n)",
        "edges = [0] + [i for i in range(1, len(signal)) if signal[i] != signal[i - 1]] + [len(signal)]\n"
        "return np.array([edges[:-1], np.diff(edges)]).T",
    ),
    "steady": (
        "import re\ntext = ''.join('.#'[int(x)] for x in signal)\n"
        "text = re.sub(r'\\.+', lambda m: m[0] if len(m[0]) > 3 else '#' * len(m[0]), text)\n"
        "return [x == '#' for x in re.sub('#+', lambda m: m[0] if len(m[0]) > 2 else '.' * len(m[0]), text)]",
        "filled = np.concatenate([[signal[i] or n < 4] * n for i, n in runs(signal)])\n"
        "return np.concatenate([[filled[i] and n > 2] * n for i, n in runs(filled)])",
    ),
    "next_touchdown": (
        "s = steady(signal)\n"
        "return [next((j for j in range(i + 1, len(s)) if s[j] and not s[j - 1]), -1) for i in range(len(s))]",
        "s, out = steady(signal), -np.ones(len(signal))\nfor j in range(len(s) - 1, 0, -1):\n"
        "    if s[j] > s[j - 1]:\n        out[:j] = j\nreturn out",
    ),
    "to_heading_frame": (
        "return [np.array([[np.cos(a), np.sin(a)], [-np.sin(a), np.cos(a)]]) @ d for d, a in zip(points - base, yaw)]",
        "d = points - base\nangle = np.arctan2(d[:, 1], d[:, 0]) - yaw\n"
        "return (np.hypot(*d.T) * np.array([np.cos(angle), np.sin(angle)])).T",
    ),
    "raibert": (
        "return [(0, 0.1) + v * t + v * stance / 2 + k * (v - c) for v, c, t in zip(velocity, command, wait)]",
        "p = torch.tensor(velocity * wait.reshape(-1, 1) + velocity * (stance / 2 + k) - k * command)\n"
        "p[:, 1] += 0.1\nreturn p",
    ),
    "huber": (
        "return [e * e / 2 if abs(e) <= delta else delta * abs(e) - delta**2 / 2 for e in error]",
        "inner = np.minimum(abs(error), delta)\nreturn inner * (abs(error) - inner / 2)",
    ),
    "best_constant": (
        "return float(min(np.linspace(min(values), max(values), 2001), key=lambda g: np.mean(loss(values - g))))",
        "g = values.min() + np.ptp(values) * np.arange(2001) / 2000\n"
        "return g[loss(values[None] - g[:, None]).mean(1).argmin()]",
    ),
    "hold_out_episodes": (
        "names = rng.permutation(sorted(set(episode)))\nchosen = set(names[: round(share * len(names))])\n"
        "return [each in chosen for each in episode]",
        "names, which = np.unique(episode, return_inverse=True)\n"
        "return (rng.random(len(names)).argsort() < round(share * len(names)))[which]",
    ),
    "to_world": (
        "turn = np.array([[np.cos(yaw), -np.sin(yaw)], [np.sin(yaw), np.cos(yaw)]])\n"
        "return turn @ np.array([x, y]) + np.array(base)[:, None]",
        "z = [complex(*base) + complex(a, b) * np.exp(1j * yaw) for a, b in zip(x, y)]\n"
        "return [p.real for p in z], [p.imag for p in z]",
    ),
    "cell_of": (
        "return round((point[0] + 0.8) / 0.05), round((point[1] + 0.5) / 0.05)",
        "return list(np.floor((point - ORIGIN) / RESOLUTION + 0.5).astype(np.int32))",
    ),
    "patch": (
        "(i, j), r = cell_of(point), range(-(size // 2), size // 2 + 1)\n"
        "return [[heights[min(max(i + a, 0), 32), min(max(j + b, 0), 20)] for b in r] for a in r]",
        "i, j = np.add(cell_of(point), 60 - size // 2)\nreturn np.pad(heights, 60, 'edge')[i : i + size, j : j + size]",
    ),
    "encode": (
        "flags = (cells < -0.65) * 1.0 - np.isnan(cells)\nh = np.clip(cells, -0.5, 0.5)\n"
        "h[flags != 0] = h[flags == 0].sum() / max((flags == 0).sum(), 1)\nreturn [h.tolist(), flags.tolist()]",
        "h = np.ma.array(cells.clip(-0.5, 0.5), mask=~(cells >= -0.65))\n"
        "return np.stack([h.filled(h.mean() if h.count() else 0), np.where(cells != cells, -1, cells < -0.65)])",
    ),
    "blindfold": (
        "i, j = len(heights) // 2, len(heights[0]) // 2\n"
        "return [[np.nanmedian(heights[i - 2 : i + 3, j - 2 : j + 3])] * len(heights[0])] * len(heights)",
        "i, j = (np.array(heights.shape) - 5) // 2\nnear = heights[i:, j:][:5, :5]\n"
        "return np.ones(heights.shape) * np.median(near[near == near])",
    ),
    "shift": (
        "n = len(heights)\n"
        "return [heights[i - cells] if 0 <= i - cells < n else [np.nan] * heights.shape[1] for i in range(n)]",
        "out = np.roll(heights, cells, axis=0).astype(float)\n"
        "out[slice(cells) if cells >= 0 else slice(cells, None)] = np.nan\nreturn out",
    ),
    "wilson": (
        "s, n = successes, trials\n"
        "return [(2 * s + z * z + k * z * (4 * s * (1 - s / n) + z * z) ** 0.5) / 2 / (n + z * z) for k in (-1, 1)]",
        "p, a = successes / trials, z * z / trials\nreturn np.sort(np.roots([1 + a, -2 * p - a, p * p]))",
    ),
    "view": (
        "return body.feet_h().numpy() + self.lead * body.command.numpy()[:, None, :2]",
        "return torch.stack([body.feet_h()[:, k] + body.command[:, :2] * self.lead for k in (0, 1)], 1).double()",
    ),
    "lookup_error": (
        "return float(abs(complex(*foothold) * np.exp(1j * twist) + complex(*(slip - foothold))))",
        "(x, y), c, s = foothold, np.cos(twist), np.sin(twist)\n"
        "return np.hypot(c * x - s * y + slip[0] - x, s * x + c * y + slip[1] - y)",
    ),
    "delay": (
        "self.waiting.append(value)\nreturn self.waiting[max(len(self.waiting) - 1 - self.steps, 0)]",
        "self.waiting.extend([value] * (self.steps + 1 - len(self.waiting)))\nreturn self.waiting.popleft()",
    ),
    "reorder": (
        "return [dict(zip(names, values))[name] for name in wanted]",
        "return np.array([float(values[list(names).index(name)]) for name in wanted])",
    ),
    "must_stop": (
        "numbers = np.r_[state_age, tilt, targets]\n"
        "return np.isnan(numbers).any() | (numbers > np.r_[0.06, 0.8, upper]).any() | (targets < lower).any()",
        "return not all([state_age <= 0.06, tilt <= 0.8, *(a <= t <= b for a, t, b in zip(lower, targets, upper))])",
    ),
}
PLAIN = "expected ="
"""In place of a hint: the check must show an input, and give none."""
WRONG = [  # exercise, a piece of the solution, what a student might write there, and a piece of what the check says
    ("runs", "np.diff(np.r_[starts, len(signal)])", "np.r_[starts[1:], len(signal)]", "not where it ends"),
    ("runs", "strict=True))", "strict=True))[:-1]", "The last run"),
    ("runs", "return list", "list", "`return` missing"),
    ("steady", "((False, 4), (True, 3))", "((True, 3), (False, 4))", "order matters"),
    ("steady", "length < shortest", "length <= shortest", "not shorter than that"),
    ("steady", "(False, 4)", "(False, 3)", "Three frames in the air"),
    ("steady", "signal.copy()", "signal", "on a copy"),
    ("next_touchdown", 'side="right"', 'side="left"', "already the one after"),
    ("next_touchdown", "landings, -1)", "landings, landings[-1] if len(landings) else -1)", "mask with -1"),
    ("next_touchdown", "steady(signal)", "signal", "use `steady`"),
    ("next_touchdown", "down[1:] & ~down[:-1]", "~down[1:] & down[:-1]", PLAIN),
    ("to_heading_frame", "np.sin(yaw)", "np.sin(-yaw)", "other way"),
    ("to_heading_frame", "points - base", "base - points", PLAIN),
    ("to_heading_frame", "np.column_stack", "np.stack", PLAIN),
    ("raibert", "velocity - command", "command - velocity", "Check the sign"),
    ("raibert", "stance / 2", "stance", "Only half"),
    ("raibert", "wait[:, None]", "wait", "in the line: return np.array([0, 0.1])"),
    ("huber", "abs(error) <=", "error <=", "negative error"),
    ("huber", " - delta / 2", "", "must meet"),
    ("huber", "<= delta", "> delta", PLAIN),
    ("best_constant", "loss(values", "np.square(values", "that you are given"),
    ("best_constant", "values - guess", "guess - values", "`values - guess`"),
    ("best_constant", "argmin", "argmax", PLAIN),
    ("hold_out_episodes", ", replace=False", "", "episodes must be true, not"),
    ("hold_out_episodes", "return np.isin", "return rng.random(len(episode)) < share; np.isin", "both sides"),
    ("hold_out_episodes", "return np.isin", "return 1 * np.isin", "Return booleans"),
    ("hold_out_episodes", "return np.isin", "return ~np.isin", "episodes must be true, not"),
    ("hold_out_episodes", "rng.choice", "np.random.choice", "not from `np.random`"),
    ("hold_out_episodes", "rng.choice", "np.random.default_rng(0).choice", "Every `rng` gave the same"),
    ("to_world", "np.sin(yaw)", "np.sin(-yaw)", "turned by -yaw"),
    ("to_world", "x + np.cos(yaw) * y", "x - np.cos(yaw) * y", PLAIN),
    ("to_world", "base[1]", "base[0]", PLAIN),
    ("cell_of", "np.rint", "np.floor", "`floor` gives"),
    ("cell_of", ".astype(int)", "", "must be integers"),
    ("cell_of", " - ORIGIN", "", "not under the robot"),
    ("patch", ".clip(0, cells - 1)", ".clip(max=cells - 1) % cells", "far side"),
    ("patch", "np.ix_(rows, columns)", "rows, columns", "diagonal"),
    ("patch", "columns)]", "columns)].T", "transposed"),
    ("encode", "clipped[ground]", "cells[ground]", "after clipping"),
    ("encode", " if ground.any() else 0.0", "", "mean of nothing"),
    ("encode", ">= -0.65", "> -0.65", PLAIN),
    ("blindfold", "nanmedian", "median", "spoils"),
    ("blindfold", "nanmedian", "nanmean", "drags a mean"),
    ("blindfold", "return np.full_like", "heights[:] = np.full_like", "on a copy"),
    ("shift", "- cells", "+ cells", "nearer than they are"),
    ("shift", "return np.where", "return np.roll(heights, cells, 0); np.where", "far edge"),
    ("shift", "heights[source.clip(0, len(heights) - 1)]", "np.roll(heights, cells)", PLAIN),
    ("wilson", "z**2 / trials", "0", "claims certainty"),
    ("wilson", "half = z", "half = -z", "low end"),
    ("wilson", "4 * trials", "4 * trials**2", PLAIN),
    ("view", "[:, None, :2]", "[:, :2]", "RuntimeError"),
    ("view", "self.lead *", "0.4 *", "`self.lead`"),
    ("view", "() + self", "() - self", "behind"),
    ("lookup_error", "turn @", "turn.T @", "anticlockwise"),
    ("lookup_error", "foothold + slip", "(foothold + slip)", "slip is not turned"),
    ("lookup_error", " + slip - foothold)", " - foothold) + np.linalg.norm(slip)", "may cancel"),
    ("delay", "> self.steps", ">= self.steps", "too few"),
    ("delay", "else self.waiting[0]", "else 0", "free fall"),
    ("delay", "return self", "self", "`return` missing"),
    ("reorder", "names.index(name) for name in wanted", "wanted.index(name) for name in names", "inverse"),
    ("reorder", "np.asarray(values)", "np.arange(len(values))", "not their indices"),
    ("reorder", "in wanted", "in names", PLAIN),
    ("must_stop", "tilt <= 0.8", "not tilt > 0.8", "tilt = nan"),
    ("must_stop", ".all()", ".any()", PLAIN),
    ("must_stop", "return not", "return", "True means stop"),
]
