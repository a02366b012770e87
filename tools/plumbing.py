"""Keep the plumbing that the scripts repeat the same text in each.

    python -m tools.plumbing           lists the differences
    python -m tools.plumbing sac_v2    copies that script's plumbing to the others

A piece is a function, a method or a class without methods, below a script's divider. Pieces of the same name
must be equal, except as OWN and EXTENDED say.
"""

import ast
import sys
from pathlib import Path

ALGOS = Path(__file__).parent.parent / "algos"
SCRIPTS = ["sac_v2", "sac_plus", "sac_v1", "soft_q", "ddpg", "ac", "siamese"]
DIVIDER = "The algorithm ends here."
OWN = {  # these scripts have their own version of the piece
    "Normalizer.__init__": SCRIPTS,
    "Normalizer.follow": ["sac_plus"],
    "FlatEnv.__init__": ["ac", "ddpg", "soft_q"],
    "FlatEnv.action": ["ac"],
    "FlatEnv.reset": ["ac"],
    "action_bounds": ["soft_q"],
    "check_observations": ["ddpg"],
    "evaluate": ["ddpg"],
    "load_policy": ["ddpg", "soft_q"],
    "upgrade": ["ac", "ddpg"],
    "Run.open_env": ["ddpg"],
    "Run.tune_cpu": ["ac"],  # its batches are too small to gain from oneDNN
}
OWN_IN_SIAMESE = {  # it has no episodes and no buffer, so its run folder is its own, smaller one
    "accelerate", "channels_first", "evaluate", "stored_args", "check_settings", "upgrade", "open_run", "main",
    "Run.__init__", "Run.tune_cpu", "Run.start", "Run.restore", "Run.begin", "Run.log", "Run.end_step", "Run.save",
    "Run.finish",
}  # fmt: skip
OWN |= {name: [*OWN.get(name, []), "siamese"] for name in OWN_IN_SIAMESE}
EXTENDED = {  # these have all its lines and some more; they are checked, but edited by hand
    "FlatEnv.observation": ["ddpg"],
    "FlatEnv.reset": ["ddpg"],
    "FlatEnv.action": ["soft_q"],
}


def pieces(source: str) -> dict[str, str]:
    lines, found = source.splitlines(keepends=True), {}
    divider = source[: source.index(DIVIDER)].count("\n")
    for top in ast.parse(source).body:
        if isinstance(top, ast.FunctionDef | ast.ClassDef) and top.lineno > divider:
            body = top.body if isinstance(top, ast.ClassDef) else []
            methods: list[ast.FunctionDef | ast.ClassDef] = [node for node in body if isinstance(node, ast.FunctionDef)]
            for node in methods or [top]:
                start = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
                found[f"{top.name}.{node.name}" if methods else top.name] = "".join(lines[start - 1 : node.end_lineno])
    return found


def differences(sources: dict[str, str]) -> list[str]:
    first: dict[str, tuple[str, str]] = {}
    report = []
    for script, source in sources.items():
        for name, text in pieces(source).items():
            if script not in OWN.get(name, []):
                origin, original = first.setdefault(name, (script, text))
                lines = iter(text.splitlines())
                extends = script in EXTENDED.get(name, []) and all(line in lines for line in original.splitlines())
                if text != original and not extends:
                    report.append(f"{name} differs between {origin}.py and {script}.py")
    return report


def copy_across(sources: dict[str, str], origin: str) -> dict[str, str]:
    originals, result = pieces(sources[origin]), dict(sources)
    for script, source in sources.items():
        for name, text in pieces(source).items():
            if name in originals and not {origin, script} & {*OWN.get(name, []), *EXTENDED.get(name, [])}:
                result[script] = result[script].replace(text, originals[name])
    return result


def read() -> dict[str, str]:
    return {script: (ALGOS / f"{script}.py").read_text(encoding="utf-8") for script in SCRIPTS}


def main() -> None:
    if sys.argv[1:]:
        if sys.argv[1] not in SCRIPTS:
            sys.exit(f"{__doc__}\nScripts: {', '.join(SCRIPTS)}")
        for script, source in copy_across(read(), sys.argv[1]).items():
            (ALGOS / f"{script}.py").write_text(source, encoding="utf-8", newline="\n")
    sys.exit("\n".join(differences(read())) or None)


if __name__ == "__main__":
    main()
