"""A chatbot that streams its replies. Type a message a line; Ctrl-D ends it.

Usage: python streaming_chatbot.py [MODEL]
"""

import sys

from guardgen import GuardedModel

name = sys.argv[1] if len(sys.argv) > 1 else "allenai/OLMo-2-0425-1B-Instruct"
guarded = GuardedModel.from_pretrained(name, system_prompt="You are a concise assistant.")

history = []
for line in sys.stdin:
    history.append({"role": "user", "content": line.strip()})
    stream = guarded.stream(history, max_new_tokens=64)
    reply = ""
    for piece in stream:
        print(piece, end="", flush=True)
        reply += piece
    print(f"  [{stream.verdict.level}]")
    # A refused turn may stay in the history: the guard leaves it out of later prompts.
    history.append({"role": "assistant", "content": reply})
