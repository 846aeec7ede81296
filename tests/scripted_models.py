"""Runs a framework's example with a model that sends given cells, and prints what it was shown.

It runs in the frameworks' own environment. Its argument is JSON: the framework, the example's
source, and the cells.
"""

import asyncio
import json
import sys


def langchain(calls, seen):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.outputs import ChatGeneration, ChatResult

    class Scripted(BaseChatModel):
        _llm_type = "scripted"

        def bind_tools(self, tools, **_):
            return self

        def _generate(self, messages, *_, **__):
            if messages[-1].type == "tool":
                parts = messages[-1].content_blocks
                images = [part["base64"] for part in parts if part["type"] == "image"]
                seen.append({"text": messages[-1].text, "images": images})
            message = AIMessage("done")
            if calls:
                call = {"name": "python", "args": calls.pop(0), "id": str(len(calls))}
                message = AIMessage("", tool_calls=[call])
            return ChatResult(generations=[ChatGeneration(message=message)])

    return Scripted()


def pydantic_ai(calls, seen):
    from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
    from pydantic_ai.models.function import FunctionModel

    def respond(messages, _):
        for part in messages[-1].parts:
            if isinstance(part, ToolReturnPart):
                images = [file.base64 for file in part.files]
                seen.append({"text": part.model_response_str(), "images": images})
        return ModelResponse([ToolCallPart("python", calls.pop(0)) if calls else TextPart("done")])

    return FunctionModel(respond)


def openai_agents(calls, seen):
    from agents import set_tracing_disabled
    from agents.testing import ScriptedModel, assistant_message, function_call

    set_tracing_disabled(True)  # Traces would be sent to OpenAI.

    class Scripted(ScriptedModel):
        async def get_response(self, *arguments, **keywords):
            response = await super().get_response(*arguments, **keywords)
            if parts := self.last_call.input[-1].get("output"):
                urls = [part["image_url"] for part in parts if "image_url" in part]
                seen.append({"text": parts[0]["text"], "images": [u.split(",")[1] for u in urls]})
            return response

    steps = [[function_call("python", call, call_id=str(n))] for n, call in enumerate(calls)]
    return Scripted([*steps, [assistant_message("done")]])


if __name__ == "__main__":
    framework, source, cells = json.loads(sys.argv[1])
    seen, example = [], {}
    model = globals()[framework]([{"cells": [{"code": code}]} for code in cells], seen)
    exec(source, example)
    answer = asyncio.run(example["ask"](model, "Go."))
    print(json.dumps({"answer": answer, "seen": seen}))
