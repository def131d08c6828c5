"""Compiler processes that are killed from outside."""

import asyncio
import os
import signal

import anyio
import pytest

from constrain.server.compiling import Compiler


def dies_for_each_file(folder):
    for file in folder.iterdir():
        file.unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    return folder.name


def test_a_dead_compiler_is_replaced_and_harms_no_later_request(tmp_path):
    async def compile_after(compiler, deaths):
        (folder := tmp_path / str(deaths)).mkdir()
        for number in range(deaths):
            (folder / str(number)).touch()
        return await compiler.run(dies_for_each_file, folder)

    async def requests():
        compiler = Compiler(60)
        with pytest.raises(anyio.BrokenWorkerProcess):
            await compile_after(compiler, 2)
        assert await compiler.run(dies_for_each_file, tmp_path / "2") == "2"
        assert await compile_after(compiler, 1) == "1"

    asyncio.run(requests())
