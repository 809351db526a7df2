"""A small coding agent in each dialect, for the scripted models. It has one tool, `read`."""

from tests.support.texts import prose

TOOL = "read", {"path": "notes.txt"}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
FUNCTION = {"name": "read", "description": "Read a file.", "parameters": SCHEMA}


class Agent:
    """It speaks the chat API. `sends_reasoning` is True, False, or "in the loop"."""

    path = "/v1/chat/completions"

    def __init__(self, server, model="a", *, seed=0, file=600, sends_reasoning=True, headers=None):
        self.server = server
        self.model = model
        self.system = prose(f"rules {seed}", 200)
        self.file = prose(f"file {seed}", file)
        self.sends_reasoning = sends_reasoning
        self.headers = headers
        self.history = []
        self.evaluated = []  # by each request of its last turn

    def ask(self, question):
        """One whole turn. Returns the tokens that its first request evaluated."""
        self.begin(question)
        while self.step():
            pass
        return self.evaluated[0]

    def begin(self, question):
        if self.sends_reasoning == "in the loop":
            for message in self.history:
                message.pop("reasoning_content", None)
        self.history.append({"role": "user", "content": question})
        self.evaluated = []

    def step(self):
        """Returns whether it has run the tool, and so must ask again."""
        return self.take(self.send())

    def send(self):
        reply = self.server.http.post(self.path, json=self.body(), headers=self.headers)
        assert reply.status_code == 200, reply.text
        self.evaluated.append(self.count(reply.json()))
        return reply.json()

    def body(self):
        messages = [{"role": "system", "content": self.system}, *self.history]
        tools = [{"type": "function", "function": FUNCTION}]
        return {"model": self.model, "messages": messages, "tools": tools, "temperature": 0}

    def count(self, reply):
        return reply["timings"]["prompt_n"]

    def take(self, reply):
        message = reply["choices"][0]["message"]
        assert message["reasoning_content"]
        if not self.sends_reasoning:
            del message["reasoning_content"]
        self.history.append(message)
        for call in message.get("tool_calls", ()):
            self.history.append({"role": "tool", "tool_call_id": call["id"], "content": self.file})
        return "tool_calls" in message


class OllamaAgent(Agent):
    path = "/ollama/api/chat"

    def body(self):
        return super().body() | {"stream": False, "options": {"temperature": 0}}

    def count(self, reply):
        return self.server.last_request()["tokens_evaluated"]

    def take(self, reply):
        message = reply["message"]
        assert message["thinking"]
        if not self.sends_reasoning:
            del message["thinking"]
        self.history.append(message)
        for _ in message.get("tool_calls", ()):
            self.history.append({"role": "tool", "tool_name": "read", "content": self.file})
        return "tool_calls" in message


class MessagesAgent(Agent):
    path = "/v1/messages"

    def body(self):
        tools = [{"name": "read", "description": "Read a file.", "input_schema": SCHEMA}]
        fields = {"system": self.system, "messages": self.history, "max_tokens": 100}
        return {"model": self.model, "tools": tools, "temperature": 0, **fields}

    def count(self, reply):
        return reply["usage"]["input_tokens"]

    def take(self, reply):
        blocks = [b for b in reply["content"] if self.sends_reasoning or b["type"] != "thinking"]
        self.history.append({"role": "assistant", "content": blocks})
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            result = {"type": "tool_result", "tool_use_id": call["id"], "content": self.file}
            self.history.append({"role": "user", "content": [result]})
        return bool(calls)


class ResponsesAgent(Agent):
    path = "/v1/responses"

    def body(self):
        tools = [{"type": "function", **FUNCTION}, {"type": "web_search"}]
        fields = {"instructions": self.system, "input": self.history}
        return {"model": self.model, "tools": tools, "temperature": 0, **fields}

    def count(self, reply):
        usage = reply["usage"]
        return usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"]

    def take(self, reply):
        items = [i for i in reply["output"] if self.sends_reasoning or i["type"] != "reasoning"]
        self.history += items
        calls = [item for item in items if item["type"] == "function_call"]
        for call in calls:
            result = {"type": "function_call_output", "call_id": call["call_id"]}
            self.history.append(result | {"output": self.file})
        return bool(calls)


DIALECTS = Agent, OllamaAgent, MessagesAgent, ResponsesAgent
