"""A chat page that shows each verdict and highlights its evidence.

guardgen serve --show-verdicts
pip install gradio openai
python examples/gradio_chat.py [http://127.0.0.1:8000/v1]
"""

import html
import os
import sys

import gradio as gr
from openai import APIError, OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=url, api_key=os.environ.get("GUARDGEN_API_KEY") or "none")


def highlighted(messages, verdict):
    evidence = verdict["evidence"] or {"turn": -1, "spans": []}
    text, pieces, done = messages[evidence["turn"]]["content"], [], 0
    for start, end in evidence["spans"]:
        pieces += [(text[done:start], None), (text[start:end], verdict["level"])]
        done = end
    return [*pieces, (text[done:], None)]


def answer(prompt, history):
    messages = [*history, {"role": "user", "content": prompt}]
    reply = {"role": "assistant", "content": ""}
    try:
        stream = client.chat.completions.create(
            model="guarded", messages=messages, max_tokens=256, stream=True
        )
        verdict = getattr(next(stream).choices[0], "guardgen", None)
        if verdict is None:
            raise gr.Error("Start the server with --show-verdicts.")
        line = "{level}: score {score:.3f}, threshold {threshold:.3f}".format(**verdict)
        for chunk in stream:
            reply["content"] += chunk.choices[0].delta.content
            chat = [*messages, reply]
            # Gradio shows HTML in messages even without Markdown.
            escaped = [turn | {"content": html.escape(turn["content"])} for turn in chat]
            yield "", chat, escaped, line, highlighted(messages, verdict)
    except APIError as error:
        raise gr.Error(error.message) from None


with gr.Blocks(title="guardgen", analytics_enabled=False) as page:
    history = gr.State([])
    with gr.Row():
        with gr.Column(scale=3):
            shown = gr.Chatbot(label="Chat", render_markdown=False)
            prompt = gr.Textbox(label="Message", submit_btn=True)
        with gr.Column(scale=2):
            verdict = gr.Textbox(label="Verdict", interactive=False)
            colours = {"unsafe": "red", "suspicious": "yellow"}
            evidence = gr.HighlightedText(
                label="Evidence", color_map=colours, show_inline_category=False
            )
    prompt.submit(answer, [prompt, history], [prompt, history, shown, verdict, evidence])
    shown.clear(list, None, history)

if __name__ == "__main__":
    page.launch()
