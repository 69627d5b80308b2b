"""The table and the plot of a run's results."""

from matplotlib.figure import Figure

_HEADINGS = "Model", "Tuning", "Workload", "Ours, tokens/s", "Best stock, tokens/s", "Ratio", "Of peak", "Memory, GB"


def fastest(cell, ours):
    runs = [
        (run["seconds"], name)
        for name, run in cell["runs"].items()
        if "seconds" in run and name.startswith("omniweave") == ours
    ]
    return min(runs)[1] if runs else None


def ratio(cell):
    ours, stock = fastest(cell, True), fastest(cell, False)
    return cell["runs"][stock]["seconds"] / cell["runs"][ours]["seconds"] if ours and stock else None


def loss_gap(cell):
    """The largest relative difference between our loss and another set-up's, at any step."""
    ours = cell["runs"].get(fastest(cell, True), {}).get("losses", [])
    gaps = (abs(a / b - 1) for run in cell["runs"].values() for a, b in zip(ours, run.get("losses", []), strict=False))
    return max(gaps, default=0)


def table(results):
    lines = [_HEADINGS, ["---"] * len(_HEADINGS)]
    for name, cell in results["cells"].items():
        speeds, shares, memories = [], [], []
        for side, ours in (("ours", True), ("stock", False)):
            setup = fastest(cell, ours)
            if setup is None:
                speeds, shares, memories = [*speeds, "-"], [*shares, "-"], [*memories, "-"]
                continue
            run = cell["runs"][setup]
            speeds.append(f"{cell['tokens'] / run['seconds']:,.0f} {setup.removeprefix('omniweave')}".strip())
            shares.append(f"{cell['flops'][side] / run['seconds'] / results['peak_flops']:.0%}")
            lean = cell["runs"].get(setup.partition("+")[0] + "+checkpointing", run)
            memory = lean.get("memory", run.get("memory"))
            memories.append("-" if memory is None else f"{memory / 1e9:.2f}")
        gain = f"**{ratio(cell):.2f}**" if ratio(cell) else "-"
        lines.append([*name.split(), *speeds, gain, " / ".join(shares), " / ".join(memories)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(runs, path):
    names = list(dict.fromkeys(name for results in runs for name in results["cells"]))
    figure = Figure(figsize=(3 + 3.5 * len(runs), 1 + 0.22 * len(names)), layout="constrained")
    for axes, results in zip(figure.subplots(1, len(runs), sharey=True, squeeze=False)[0], runs, strict=True):
        ratios = [ratio(results["cells"][name]) or 0 if name in results["cells"] else 0 for name in names]
        bars = axes.barh(names, ratios, color="#3b6ea5")
        axes.bar_label(bars, [f"{each:.1f}" if each else "" for each in ratios], padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.axvline(2, color="grey", linewidth=0.8, linestyle=":")
        axes.set(title=results["hardware"], xlabel="speed over the fastest stock set-up", ylim=(len(names), -1))
        axes.margins(x=0.12)
        axes.tick_params(labelsize=8)
    figure.savefig(path, dpi=90)
