"""One question about one picture, over each protocol, by that protocol's own client."""

import base64

import anthropic
import ollama
import openai

from layaway.client import Client
from tests.support.pictures import data_url


def over_grpc(server, model, image, question):
    content = [{"type": "image", "image": image}, {"type": "text", "text": question}]
    with Client(server.address) as client:
        turns = [{"role": "user", "content": content}]
        return client.generate(turns, model=model, temperature=0, max_tokens=16).text


def over_chat(server, model, image, question):
    part = {"type": "image_url", "image_url": {"url": data_url(image), "detail": "auto"}}
    turns = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.chat.completions.create(
            model=model, messages=turns, temperature=0, max_tokens=16
        )
    return reply.choices[0].message.content


def over_responses(server, model, image, question):
    part = {"type": "input_image", "image_url": data_url(image)}
    turns = [{"role": "user", "content": [part, {"type": "input_text", "text": question}]}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        reply = client.responses.create(
            model=model, input=turns, temperature=0, max_output_tokens=16
        )
    return reply.output_text


def over_messages(server, model, image, question):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(image).decode()}
    content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        reply = client.messages.create(
            model=model,
            messages=[{"role": "user", "content": content}],
            max_tokens=16,
            extra_body={"temperature": 0},
        )
    return reply.content[0].text


def over_ollama_chat(server, model, image, question):
    turns = [{"role": "user", "content": question, "images": [image]}]
    options = {"temperature": 0, "num_predict": 16}
    return ollama.Client(server.url).chat(model, turns, options=options).message.content


def over_ollama_generate(server, model, image, question):
    options = {"temperature": 0, "num_predict": 16}
    client = ollama.Client(server.url)
    return client.generate(model, question, images=[image], options=options).response


OVER_HTTP = [over_chat, over_responses, over_messages, over_ollama_chat, over_ollama_generate]
