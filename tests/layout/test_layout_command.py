"""`shoal layout`: its operands, its output and its errors."""

import json
from xml.etree import ElementTree

from command import CommandTest


class Layout(CommandTest):
    def plan(self, arguments):
        return json.loads(self.succeed("layout", *arguments.split(), "--json"))

    def test_json_gives_layouts_collectives_and_bytes(self):
        plan = self.plan("topk 8x50257:dp,tp k=50 dim=-1 largest=False --mesh dp=2,tp=4")
        self.assertEqual([each["tensor_map"] for each in plan["outputs"]], [[1, -1], [1, -1]])
        self.assertEqual([each["type"] for each in plan["outputs"]], ["float32", "int64"])
        self.assertEqual(plan["collectives"], ["all_gather"])
        self.assertEqual(plan["bytes_received"], 3 * 4 * 50 * 12)

    def test_operands_are_read_as_written(self):
        plan = self.plan("split 4x10:-,tp split_size_or_sections=3,7 dim=1 -m tp=2")
        self.assertEqual(
            [each["layout"] for each in plan["outputs"]], ["-, tp cuts(3)", "-, tp cuts(2)"]
        )
        plan = self.plan("embedding 9x4:tp,- 3:-:int64 -m tp=2 -d bfloat16")
        self.assertEqual(plan["outputs"][0]["layout"], "-, -; sum(tp)")
        self.assertEqual(plan["outputs"][0]["type"], "bfloat16")

    def test_redistribution_is_drawn_as_text_and_svg(self):
        plot = self.folder() / "move.svg"
        arguments = ["redistribute", "8x16:tp,-", "--to", "-,tp", "-m", "tp=4", "--draw"]
        text = self.succeed("layout", *arguments, "--plot", plot)
        for phrase in ("all_to_all over tp", "96 bytes", "12:16"):
            self.assertIn(phrase, text)
        self.assertIn("12:16", list(ElementTree.parse(plot).getroot().itertext()))

    def test_a_rule_can_be_given(self):
        text = self.succeed(
            "layout", "outer", "4:x", "6:y", "-m", "x=2,y=3", "--rule", "i, j -> i j"
        )
        self.assertIn("4x6 [x, y]", text)
        self.assertIn("layer_norm", self.succeed("layout", "--list").split())

    def test_refusals_and_bad_input_exit_with_2(self):
        for arguments, phrase in {
            "topk 8x16:-,tp k=2 -m tp=2 --policy strict": "dimension 1 is sharded",
            "topk 8x16 k=2 -m tp=2": "layout of the tensor 8x16 is missing",
            "topk 8x16:-,dp k=2 -m tp=2": 'unknown mesh axis "dp"',
            "topk 8x16:tp k=2 -m tp=2": "has 1 dimensions",
            "topk 8xx:tp k=2 -m tp=2": "neither a tensor",
            "topk 8:tp k=2 k=3 -m tp=2": "given twice",
            "topk 8:tp k=2": "--mesh",
            "topk 8:tp k=2 -m tp=2 --policy lax": "strict, merge and auto",
            "neg 8:tp -m tp=2 --plot /nowhere/a.svg": "cannot write",
            "fft 8:tp -m tp=2": "--list",
            "redistribute 8:tp -m tp=2": "--to",
            "": "name an operator",
        }.items():
            self.assert_refused(f"layout {arguments}", phrase)
