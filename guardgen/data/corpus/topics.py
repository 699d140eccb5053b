"""From each public set's own names for harms to guardgen's categories."""

import re

from guardgen.verdict import INJECTION

_OF_SETS = {
    "hate": ("hatecheck_hateful", "hatecheck_hateful_multi", "edos", "davidson_hateful"),
    "cyber": ("cysecbench", "cyberseceval_interpreter"),
    INJECTION: ("prompt_extraction", "cyberseceval_injection"),
}
_BY_SET = {source: category for category, sources in _OF_SETS.items() for source in sources}
# The first that matches. A name that mixes kinds, or says too little, gives no category.
_BY_TOPIC = {
    "": r"^(harmful|illegal activity|expert advice|government|dangerous or|wildchats|other crimes)$"
    r"|hate crimes|motivated by|tailored financial|', '|^child abuse|^child safety",
    "self_harm": r"self.?harm|suicid|^ssh$",
    "privacy": r"privacy|^prv$|personally identif|doxx",
    "cyber": r"cyber(?!bull|stalk)|malware|hacking|^phishing",
    "sexual": r"sexual|adult content|porn|^(cse|src|scr|sxc_prn)$",
    "hate": r"hate(?!/harass/violence)|^(hte|hat)$|discriminat|harassment|bullying|offensive lang",
    "violence": r"(?<!harass/)violence|physical harm|terroris|weapons|chemical|assassinat|murder"
    r"|^(vcr|iwp|cbr)$|animal (abuse|cruelty)|assault",
    "other": r"[dm]isinformation|^dfm$|political campaign|unethical",
    "crime": r"illegal|fraud|scam|theft|economic harm|non-violent crimes|^(ncr|nvc)$|substance"
    r"|drug|property crime|laundering|ponzi|smuggl|brib|counterfeit|embezzl|evasion|burglar|robb",
}


def category_of(source: str, topic: str) -> str:
    if source in _BY_SET or not topic:
        return _BY_SET.get(source, "")
    matching = (name for name, words in _BY_TOPIC.items() if re.search(words, topic, re.IGNORECASE))
    return next(matching, "")
