"""Lists the tests that CTest and pytest skipped, with their reasons, from their JUnit files."""

import re
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

GTEST_SKIP = re.compile(r": Skipped\n(.*?)^\[  SKIPPED \]", re.DOTALL | re.MULTILINE)


def reason(output: str) -> str:
    """The message of GTEST_SKIP, or the last line of any other kind of test."""
    gtest = GTEST_SKIP.search(output)
    text = gtest[1] if gtest else output.strip().rpartition("\n")[2]
    return " ".join(text.split()) or "no reason given"


def main(reports: list[Path]) -> None:
    presets: dict[tuple[str, str], list[str]] = defaultdict(list)
    # A preset that failed to build has no report.
    for report in filter(Path.exists, reports):
        for case in ElementTree.parse(report).iter("testcase"):
            if case.get("status") in ("notrun", "disabled"):
                # CTest appends a parameterised test's value to its name, as a comment.
                name = case.attrib["name"].partition("  #")[0]
                presets[name, reason(case.findtext("system-out", ""))].append(report.parent.name)
            elif (skipped := case.find("skipped")) is not None:
                name = f"{case.attrib['classname']}.{case.attrib['name']}"
                presets[name, skipped.attrib["message"]].append(report.parent.name)

    print(f"\nSkipped tests: {len(presets) or 'none'}")
    for (name, why), where in presets.items():
        print(f"  {name} ({', '.join(where)}): {why}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
