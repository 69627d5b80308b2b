"""Talk to a model in a browser: python examples/talk.py MODEL_OR_ADAPTER [PORT]

Needs Gradio (pip install '.[talk]'), which streams sound through the ffmpeg program.
"""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import gradio as gr

import omniweave as ow


def page(model, processor, **generation):
    worker = ThreadPoolExecutor(1)  # CUDA graphs belong to one thread, and Gradio calls from many

    def reply(recording, text, speaker, history):
        parts = [{"type": "audio", "path": recording}] if recording else []
        if not parts and not text.strip():
            raise gr.Error("Record or type something first.", print_exception=False)
        history = [*history, {"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        try:
            events = model.stream(**processor.encode([history]).to(model.device), speaker=speaker, **generation)
        except ow.OmniweaveError as error:
            raise gr.Error(str(error), print_exception=False) from error
        ids, answer = [], ""
        try:
            while (event := worker.submit(next, events, None).result()) is not None:
                if event.audio is None:
                    ids += event.text_ids.tolist()
                    continue
                answer = processor.decode(ids, skip_special_tokens=True)
                yield answer, (24_000, (event.audio * 32767).short().cpu().numpy()), gr.skip()
        finally:
            worker.submit(events.close)
        answer = processor.decode(ids, skip_special_tokens=True)
        yield answer, None, [*history, {"role": "assistant", "content": answer}]

    with gr.Blocks(title="omniweave", analytics_enabled=False) as blocks:
        history = gr.State([])
        with gr.Row():
            with gr.Column():
                recording = gr.Audio(label="Say something", sources=["microphone", "upload"], type="filepath")
                text = gr.Textbox(label="Or type")
                speaker = gr.Dropdown(model.voices, label="Voice")
                send = gr.Button("Send", variant="primary")
            with gr.Column():
                answer = gr.Textbox(label="Reply", lines=4, interactive=False)
                sound = gr.Audio(label="Spoken", streaming=True, autoplay=True, interactive=False, elem_id="spoken")
                stop, forget = gr.Button("Stop"), gr.Button("New conversation")
        talking = gr.on([send.click, text.submit], reply, [recording, text, speaker, history], [answer, sound, history])
        talking.success(lambda: (None, ""), None, [recording, text])
        stop.click(None, cancels=talking)
        forget.click(lambda: ([], ""), None, [history, answer], cancels=talking)
    return blocks


if __name__ == "__main__":
    path, *port = sys.argv[1:]
    if shutil.which("ffmpeg") is None:
        sys.exit("Gradio needs ffmpeg on PATH to stream sound")
    model = ow.AutoOmniModel.from_pretrained(path, device_map="auto")
    if not model.voices:
        sys.exit(f"{path} has no talker, so it cannot speak")
    blocks = page(model, ow.AutoOmniProcessor.from_pretrained(path))
    blocks.launch(server_name="127.0.0.1", server_port=int(port[0]) if port else None, share=False)
