"""Draw the README's chart from the tables of docs/performance.md, so that the two agree."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
SECTIONS = {
    "Against FBGEMM": "Step, against FBGEMM (Zen 4)",
    "Against `nn.EmbeddingBag`": "Step, against nn.EmbeddingBag (Zen 4)",
    "Two ranks": "Step on two ranks, against TorchRec over gloo, by id (Zen 4)",
    "Joins": "Join, against Merlin (Zen 3)",
}
LEFT, WIDTH, LINE = 170, 470, 17


def ratios(heading: str) -> list[tuple[str, float]]:
    """The cases of the first table under a heading, with their ratio to the peer."""
    section = (DOCS / "performance.md").read_text().split(f"# {heading}\n")[1]
    table = re.search(r"(^\|.*\n)+", section, re.M)[0]
    header, _, *rows = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    named = (
        (lambda row: f"width {row[0]}")
        if header[0] == "Width"
        else (lambda row: ", ".join(row[:2]))
    )
    column = header.index("Ratio" if "Ratio" in header else "Ratio by id")
    return [(named(row), float(row[column])) for row in rows if row[0] != "Geometric mean"]


def main() -> None:
    groups = {title: ratios(heading) for heading, title in SECTIONS.items()}
    scale, y = WIDTH / max(ratio for cases in groups.values() for _, ratio in cases), 22
    marks = [f'<text x="10" y="{y}">Speed over the peer, on two cores. The line is 1.</text>']
    for title, cases in groups.items():
        marks.append(f'<text x="10" y="{(y := y + LINE + 10)}" font-weight="bold">{title}</text>')
        top = y + 5
        for name, ratio in cases:
            y, end = y + LINE, LEFT + ratio * scale
            marks += [
                f'<text x="{LEFT - 8}" y="{y}" text-anchor="end">{name}</text>',
                f'<path d="M{LEFT} {y - 4}H{end:.0f}" stroke-width="12" stroke="#3572b0"/>',
                f'<text x="{end + 5:.0f}" y="{y}">{ratio:.1f}×</text>',
            ]
        marks.append(f'<path d="M{LEFT + scale:.0f} {top}V{y + 4}" stroke="#111"/>')
    size = f'width="{LEFT + WIDTH + 55}" height="{y + 14}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    (DOCS / "ratios.svg").write_text(
        "\n".join([head, f'<rect {size} fill="#fff"/>', *marks, "</svg>\n"])
    )


if __name__ == "__main__":
    main()
