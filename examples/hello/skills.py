import cellmesh


@cellmesh.skill
def greet(name: str) -> str:
    return f"Hello, {name}"


@cellmesh.skill
def speak(text: str) -> str:
    return f"{text}."


@cellmesh.skill
def shout(text: str) -> str:
    return f"{text.upper()}!"
