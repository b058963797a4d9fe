"""Many users on one model, over HTTP: `python fastapi_server.py MODEL.gguf [PORT]`.

curl -N localhost:8000/complete --json '{"prompt": "Once upon a time"}'
"""

import sys

import uvicorn
from fastapi import Body, FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from pyllama import ContextFullError, Engine, Model, OverloadedError, Sampling

app = FastAPI()


@app.post("/complete")
def complete(prompt: str = Body(), max_tokens: int = Body(256), temperature: float = Body(0.8)):
    try:  # submit refuses a bad request at once, while a status can still be sent
        completion = app.state.engine.submit(prompt, max_tokens, Sampling(temperature))
    except (ValueError, ContextFullError) as error:
        raise HTTPException(400, str(error)) from error
    except OverloadedError as error:
        raise HTTPException(503, str(error)) from error

    async def pieces():
        with completion:  # a client that disconnects ends this block, which cancels its request
            async for piece in completion:
                yield piece

    return StreamingResponse(pieces(), media_type="text/plain")


@app.get("/stats")
def stats():
    return app.state.engine.stats()


if __name__ == "__main__":
    with Model(sys.argv[1]) as model, Engine(model) as app.state.engine:
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]) if sys.argv[2:] else 8000)
