import sys

import uvicorn
from fastapi import Cookie, FastAPI, Response, WebSocket
from fastapi.responses import HTMLResponse, RedirectResponse

app = FastAPI()


@app.get("/login")
def login() -> Response:
    response = RedirectResponse("/items")
    response.set_cookie("user", "ada")
    return response


@app.get("/items/", response_class=HTMLResponse)
def items(user: str = Cookie("nobody")) -> str:
    return f"<h1>{user}</h1>"


@app.websocket("/items/ws")
async def echo(socket: WebSocket) -> None:
    await socket.accept()
    await socket.send_text((await socket.receive_text()).upper())
    await socket.close()


uvicorn.run(app, port=int(sys.argv[1]), log_level="warning")
