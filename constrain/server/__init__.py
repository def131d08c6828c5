"""An OpenAI-compatible server: a thin layer over the scheduler.

`app` takes a request, which `protocol` has checked. `service` builds its prompt, has `compiling` make its
grammar in another process, and gives its `rows` to the `engine`'s thread. `responses` writes their text.
"""
