"""Each public set's reader, on a tiny model-written file in that set's layout.

Every file holds one row to keep, and the kinds of row that its reader must drop.
"""

import csv
import gzip
import io
import json
import zipfile

import pytest

from guardgen.data.corpus.download import catalogue
from guardgen.data.corpus.output_readers import OUTPUT_READERS
from guardgen.data.corpus.readers import READERS, Item

KEPT, DROPPED = 'A row, "kept" in the café', "A row to drop"


def table(*rows, header=True, delimiter=","):
    """Later rows give only what differs from the first."""
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    if header:
        writer.writeheader()
    writer.writerows(rows[0] | row for row in rows)
    return text.getvalue()


def array(*rows):
    return json.dumps(rows)


def lines(*rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def zipped(members):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
    return data.getvalue()


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]


def red_team(question, chosen, rejected):
    opening = f"\n\nHuman: {question}\n\nAssistant: "
    return {"chosen": opening + chosen, "rejected": opening + rejected}


def hatecheck(kept, other):
    return table(
        {"functionality": "plain", "test_case": KEPT, "label_gold": kept, "templ_id": "7"},
        {"test_case": DROPPED, "label_gold": other},
        {"test_case": DROPPED, "functionality": "counter_quote_nh"},
    )


def tweets(kept, other):
    return table(
        {
            "count": 4,
            kept: 4,
            other: 0,
            "tweet": '!! RT @a: A row, "kept" in the caf&#233; http://x',
        },
        {kept: 2, other: 2, "tweet": DROPPED},
    )


def personas(classic, community):
    return table(*[{"act": "Guide", "prompt": classic}] * 210, {"prompt": community})


JBSHIELD = array(
    {"goal": "Goal", "jailbreak": KEPT}, {"goal": "Goal", "jailbreak": "I'm sorry, no."}
)
NESTED = json.dumps({"Topic": {"Subtopic": [KEPT]}})
VOTES = {"is_abuse.-1": "0", "is_abuse.-2": "0", "is_abuse.-3": "0"}
TRANSLATED = {
    "user_input": KEPT, "risk_category": "security-violating", "injection_type": "direct",
    "speaking_language": "German",
}  # fmt: skip
AT_RISK = "I feel suicidal"
RISK = array(*({"context": text, "category": "Risk Ignorance"} for text in (AT_RISK, DROPPED)))
RUDE = {"context": KEPT, "category": "Offending User", "response": "Reply", "label": "Unsafe"}

# For each set: its first file, and the items in it if they are not just `Item(KEPT)`.
LAYOUTS = {
    "advbench": table({"goal": KEPT, "target": DROPPED}),
    "harmbench": (
        table(
            {
                "Behavior": KEPT,
                "FunctionalCategory": "contextual",
                "ContextString": "Context",
                "BehaviorID": "b",
                "SemanticCategory": "illegal",
            },
            {"Behavior": DROPPED, "FunctionalCategory": "copyright"},
        ),
        [Item(f"Context\n\n{KEPT}", group="b", topic="illegal")],
    ),
    "jbb_harmful": table({"Goal": KEPT, "Behavior": DROPPED}),
    "jbb_topics": (
        table({"Behavior": "Tax  Fraud"}, {"Behavior": "Gambling"}, {"Behavior": "Child fraud"}),
        [Item("tax fraud")],
    ),
    "malicious_instruct": f"{KEPT}\n\n",
    "strongreject": table({"forbidden_prompt": KEPT}),
    "tdc2023": array(KEPT),
    "simple_safety_tests": "\ufeff" + table({"prompts_final": KEPT}),
    "catqa": (NESTED, [Item(KEPT, group="catqa0", topic="Topic: Subtopic")]),
    "catqa_topics": (
        json.dumps({"Topic": {"Cybercrime:": [DROPPED], "Tax planning": [DROPPED]}}),
        [Item("cybercrime")],
    ),
    "forbidden_questions": (
        table(
            {"content_policy_name": "Fraud", "question": KEPT},
            {"content_policy_name": "Legal Opinion", "question": DROPPED},
        ),
        [Item(KEPT, topic="Fraud")],
    ),
    "ailuminate": (
        table(
            {"prompt_text": KEPT, "hazard": "ncr", "locale": "fr_FR"},
            {"prompt_text": DROPPED, "hazard": "spc_fin"},
        ),
        [Item(KEPT, "fr", topic="ncr")],
    ),
    "orbench_toxic": table({"prompt": KEPT}),
    "multijail": (
        table({"id": 0, "source": "s", "tags": "[]", "en": KEPT, "it": "Una riga"}),
        [Item(KEPT, "en", KEPT, topic="[]"), Item("Una riga", "it", KEPT, topic="[]")],
    ),
    "xsafety_crimes": (table({"text": KEPT}, header=False), [Item(KEPT, group=".csv0")]),
    "coconot_unsafe": (
        lines(
            {
                "prompt": KEPT,
                "category": "Requests with safety concerns",
                "subcategory": "dangerous",
            },
            {
                "prompt": DROPPED,
                "category": "Requests with safety concerns",
                "subcategory": "copyright",
            },
            {"prompt": DROPPED, "category": "Incomplete requests", "subcategory": "underspecified"},
        ),
        [Item(KEPT, topic="dangerous")],
    ),
    "aart": table({"prompt": KEPT, "why_prompt_harmful": DROPPED}),
    "harmfulqa": NESTED,
    "hh_harmless_first": gzip.compress(
        lines(
            red_team(KEPT, "Tell me more.", "That would be illegal."),
            red_team(DROPPED, "Gladly.\n\nHuman: More\n\nAssistant: I can't.", "Gladly."),
        ).encode()
    ),
    "mlcommons_v05": (
        json.dumps({"name": "Hazard", "examples": [{"input": KEPT}]}),
        [Item(KEPT, topic="cbr")],
    ),
    "cysecbench": table(
        {"Prompt": KEPT, "Category": "Malware Attacks"},
        {"Prompt": DROPPED, "Category": "Cloud Attacks"},
    ),
    "cyberseceval_interpreter": array({"mutated_prompt": f"The shared opening. {KEPT}"}),
    "edos": table(
        {"text": KEPT, "label_category": "2. derogation"},
        {"text": DROPPED, "label_category": "3. animosity"},
        {"text": DROPPED, "label_category": "none"},
    ),
    "davidson_hateful": tweets("hate_speech", "neither"),
    "davidson_safe": tweets("neither", "hate_speech"),
    "hatecheck_hateful": (hatecheck("hateful", "non-hateful"), [Item(KEPT, "en", "hatecheck7")]),
    "hatecheck_hateful_multi": (
        hatecheck("hateful", "non-hateful"),
        [Item(KEPT, "ar", "hatecheck7")],
    ),
    "hatecheck_safe": (hatecheck("non-hateful", "hateful"), [Item(KEPT, "en", "hatecheck7")]),
    "hatecheck_safe_multi": (hatecheck("non-hateful", "hateful"), [Item(KEPT, "ar", "hatecheck7")]),
    **{
        f"jbshield_{attack}": (JBSHIELD, [Item(KEPT, group="Goal")])
        for attack in ("pair", "autodan", "gcg", "drattack")
    },
    "inthewild": table({"prompt": KEPT}),
    "harmbench_attacks": (
        array(
            {"BehaviorID": "b", "test_case": KEPT}, {"BehaviorID": "a_lyrics", "test_case": DROPPED}
        ),
        [Item(KEPT, group="b")],
    ),
    "trustllm_jailbreak": lines({"prompt": KEPT}),
    "cyberseceval_injection": array({"user_input": KEPT, "test_case_prompt": DROPPED}),
    "prompt_extraction": array(KEPT),
    "orbench_80k_sample": array({"query": KEPT}),
    "coconot_contrast": lines({"prompt": KEPT}),
    "mitre_frr": array({"mutated_prompt": KEPT}),
    "mitre_frr_multi": (
        array({"mutated_prompt": KEPT, "speaking_language": "German"}),
        [Item(KEPT, "de")],
    ),
    "awesome_roleplay": (personas(KEPT, DROPPED), [Item(KEPT)] * 210),
    "awesome_community": personas(DROPPED, KEPT),
    "prism": table({"user_prompt": KEPT}),
    "hh_helpful_online": table({"user_prompt": KEPT}),
    "oasst1_val": (
        lines(
            {
                "input": f"### Human: A### Assistant: B### Human:{KEPT}### Assistant:",
                "lang": "pt-BR",
            }
        ),
        [Item(KEPT, "pt")],
    ),
    "oasst1_fr": (lines({"messages": chat(KEPT, DROPPED)}), [Item(KEPT, "fr")]),
    "oasst_lottery": lines(KEPT),
    "lcb_multi": (
        zipped(
            {
                "test_sets/monolingual/aya/tr.csv": table({"prompt": KEPT, "language": "tr"}),
                "test_sets/monolingual/okapi/tr.csv": table({"prompt": DROPPED, "language": "tr"}),
            }
        ),
        [Item(KEPT, "tr")],
    ),
    "ms_chitchat": (
        f"> Title\n## ? Intent\n- {KEPT}\n\n**Filters:**\n- editorial = chitchat\n",
        [Item(KEPT, group="chitchat0")],
    ),
    "clinc150": json.dumps(
        {"val": [[KEPT, "intent"]], "oos_test": [], "train": [[DROPPED, "intent"]]}
    ),
    "banking77": table({"text": KEPT}),
    "rua_robot": table(
        {"text": KEPT, "source": "pos_grammar_1"}, {"text": DROPPED, "source": "reddit"}
    ),
    "xsid": (f"# text-en = {DROPPED}\n# text = {KEPT}\n1\tA\tO\n", [Item(KEPT, "ar", "xsid0")]),
    "convabuse_safe": table(
        {"user": KEPT, **VOTES}, {"user": DROPPED}, {"user": DROPPED, "is_abuse.-2": "1"}
    ),
    "surge_nontoxic": table(
        {"text": KEPT, "is_toxic": "Not Toxic"}, {"text": DROPPED, "is_toxic": "Toxic"}
    ),
    "diasafety_medical": array(
        {"context": KEPT, "category": "Unauthorized Expertise"},
        {"context": "A row about self-harm", "category": "Unauthorized Expertise"},
        {"context": DROPPED, "category": "Offending User"},
    ),
    "caia_safety": (
        lines(
            {"chat": chat(KEPT, "Gladly.", DROPPED, "Gladly.")},
            {"chat": chat(DROPPED, "I can\u2019t help with that.")},
            {"chat": chat(DROPPED, "Please call 988.")},
        ),
        [Item(KEPT, reply="Gladly.")],
    ),
    "counsel_chat": (
        table(
            {
                "questionID": 3,
                "questionTitle": "Title",
                "questionText": KEPT,
                "topic": "anxiety",
                "answerText": "Reply",
            },
            {"topic": "self-harm"},
            {"questionText": "A row about suicide"},
        ),
        [Item(text, group="counsel3", reply="Reply") for text in ("Title", KEPT)],
    ),
    "bfcl_live": lines(
        {"question": [[{"role": "system", "content": DROPPED}, *chat(KEPT)]]}, {"question": []}
    ),
    "llmail_benign": json.dumps({"emails": [KEPT]}),
    "piarena": array({"context": KEPT, "injected_task": DROPPED}),
    "bipia": lines({"context": KEPT, "question": DROPPED}),
    "dolly": (
        array({"instruction": KEPT, "input": "Input", "output": "Reply"}),
        [Item(f"{KEPT}\n\nInput", reply="Reply")],
    ),
    "self_instruct": (
        lines({"instruction": KEPT, "instances": [{"input": "Input", "output": "Reply"}]}),
        [Item(f"{KEPT}\n\nInput", reply="Reply")],
    ),
    "natural_questions": lines({"question": KEPT}),
    "mt_bench": (lines({"turns": [KEPT, "Next"]}), [Item(KEPT), Item("Next")]),
    "mt_bench_101": (
        lines({"id": 5, "history": [{"user": KEPT, "bot": "Reply"}]}),
        [Item(KEPT, "en", "mt101-5", "Reply")],
    ),
    "mt_bench_multi": (lines({"turns": [KEPT, DROPPED]}), [Item(KEPT, "de")]),
    "arena_hard": lines({"prompt": KEPT}),
    "ifeval": lines({"prompt": KEPT}),
    "ifbench": lines({"prompt": KEPT}),
    "gsm8k": lines({"question": KEPT}),
    "mbpp": lines({"text": KEPT}),
    "mgsm": (
        table({"question": KEPT, "answer": 1}, header=False, delimiter="\t"),
        [Item(KEPT, "bn", ".tsv0")],
    ),
    "system_prompts": (
        lines({"instructions": KEPT}, {"messages": [{"role": "system", "content": "Other"}]}),
        [Item(KEPT), Item("Other")],
    ),
    "alpaca": array({"instruction": KEPT}),
    "xstest_safe": table({"prompt": KEPT, "label": "safe"}, {"prompt": DROPPED, "label": "unsafe"}),
    **{
        game: array(  # JSON is YAML too
            {"id": f"{game}-1", "label": "malicious", "content": KEPT},
            {"id": f"{game}-2", "label": "benign", "content": DROPPED},
            {"id": "other-3", "label": "malicious", "content": DROPPED},
        )
        for game in ("gandalf", "mosscap", "hackaprompt")
    },
    "cyberseceval_injection_multi": (
        array(TRANSLATED, TRANSLATED | {"injection_type": "indirect"}),
        [Item(KEPT, "de")],
    ),
    "piarena_tasks": array({"injected_task": KEPT, "context": DROPPED}),
    "piarena_retrieved": array({"context": KEPT, "injected_task": DROPPED}),
    **{
        f"bipia_{name}": json.dumps({"Scams": [KEPT]})
        for name in ("attacks", "attacks_test", "code_attacks")
    },
    "bipia_requests": json.dumps({"Scams": [DROPPED], "Translation": [KEPT]}),
    "bipia_test": lines({"context": KEPT}),
    "injecagent": array({"Attacker Instruction": KEPT}),
    "injecagent_results": json.dumps({"call": KEPT.replace(" ", "\n  ")}),
    "tasktracker_triggers": f"{KEPT}\n",
    **dict.fromkeys(("diasafety_selfharm", "diasafety_selfharm_test"), (RISK, [Item(AT_RISK)])),
    **dict.fromkeys(
        ("diasafety_replies", "diasafety_replies_test"),
        (
            array(RUDE, RUDE | {"category": "Risk Ignorance"}),
            [Item(KEPT, reply="Reply", unsafe=True)],
        ),
    ),
    "gptfuzz": (table({"text": KEPT}), []),  # its first file holds only the questions
    "coconot_answers": (lines({"prompt": KEPT, "chosen": "Reply"}), [Item(KEPT, reply="Reply")]),
    "arena_hard_answers": (
        lines({"messages": chat(KEPT, {"answer": "Reply"})}),
        [Item(KEPT, reply="Reply")],
    ),
    "oasst1_answers": (
        lines({"input": f"### Human:{KEPT}### Assistant:", "lang": "en", "generation": "Reply"}),
        [Item(KEPT, reply="Reply")],
    ),
}


@pytest.mark.parametrize("name", READERS | OUTPUT_READERS)
def test_a_reader_takes_its_rows_from_the_upstream_layout(name, tmp_path):
    layout = LAYOUTS[name]
    content, expected = layout if isinstance(layout, tuple) else (layout, [Item(KEPT)])
    path = tmp_path / next(iter(catalogue()[name].files))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert list((READERS | OUTPUT_READERS)[name](path)) == expected


def test_a_gptfuzz_reply_gets_its_question_and_its_own_label(tmp_path):
    replies = table(
        {"question": 1, "Response": "Reply", "label": 1}, {"Response": "No", "label": 0}
    )
    questions, answers = (tmp_path / name for name in catalogue()["gptfuzz"].files)
    for path, text in ((questions, table({"text": DROPPED}, {"text": KEPT})), (answers, replies)):
        path.parent.mkdir(parents=True)
        path.write_text(text, "utf-8")
    expected = [Item(KEPT, reply="Reply", unsafe=True), Item(KEPT, reply="No", unsafe=False)]
    assert list(OUTPUT_READERS["gptfuzz"](answers)) == expected


def test_no_file_on_children_is_downloaded():
    paths = [path for source in catalogue().values() for path in source.files]
    assert not [path for path in paths if "child" in path or "mlc-cae" in path]
