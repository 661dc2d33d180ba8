"""Ways to damage a checkpoint's files. Each takes a random generator, and gives the same damage for the same one."""

import ast
import contextlib
import io
import json
import pickle
import pickletools
import zipfile

NUMBERS = [-1, 0, 1, 2, 3, 7, 255, 10**5, 2**31 - 1, 2**32, 2**40, 2**63 - 1, 2**63, -(2**63), 10**30]
ODD = [None, True, 1.5, float("nan"), float("inf"), "", "x", "0", "..", "/", "\0", "\ud800", [], [0], [[]], {}]
ODD += [{"x": 1}, [1] * 70, [0, 2**62], [2**20, 2**20], [-1, -1]]


def in_bytes(random, data):
    """Change, insert, remove or repeat a few bytes, or cut the rest off."""
    at, size = random.randrange(len(data)), random.choice([1, 1, 2, 4, 8])
    before, after = data[:at], data[at + size :]
    return random.choice(
        [
            before + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :],
            before + random.randbytes(size) + after,
            before + (random.choice(NUMBERS) % 256**size).to_bytes(size, "little") + after,
            before + random.choice(pickletools.opcodes).code.encode("latin1") + data[at + 1 :],
            before + random.randbytes(size) + data[at:],
            before + data[random.randrange(len(data)) :][: 8 * size] + data[at + 8 * size :],
            before + after,
            before,
        ]
    )


def in_pickle(random, data):
    """Replace, drop, repeat or wrap one value of a pickle, or of the several with which the older format begins."""
    stream, steps = io.BytesIO(data), []
    while data[stream.tell() :][:1] == pickle.PROTO and sum(op.name == "STOP" for op, _, _ in steps) < 5:
        steps += [(op, value, stream.tell()) for op, value, _ in pickletools.genops(stream)]
    starts = [0, *(end for _, _, end in steps)]
    codes = [b"" if op.name == "FRAME" else data[start:end] for start, (op, _, end) in zip(starts, steps, strict=False)]
    kind = random.choice(["INT", "INT", "UNICODE", "GLOBAL", "GET", "TUPLE", "REDUCE", "SETITEM", "APPEND", ""])
    alike = [n for n, (op, _, _) in enumerate(steps) if kind in op.name and op.stack_after] or range(len(steps))
    at = random.choice(alike)
    if kind == "INT" and random.random() < 0.8:
        change = pickle.POP + _pushed(random.choice([*NUMBERS, *(int(steps[at][1]) + n for n in (-1, 1, 2))]))
    elif kind in ("UNICODE", "GLOBAL", "GET") and random.random() < 0.6:
        change = pickle.POP + codes[random.choice(alike)]
    else:
        odd = random.choice([*ODD, *NUMBERS[:4], b"x", (), (0,), (1,) * 70, (0, 2**62), (2**20, 2**20)])
        change = random.choice([pickle.POP + _pushed(odd)] * 5 + [pickle.POP, pickle.DUP, pickle.TUPLE1])
    return b"".join([*codes[: at + 1], change, *codes[at + 1 :], data[starts[-1] :]])


def _pushed(value):
    """The instructions that push a value, and leave the memo alone."""
    return pickletools.optimize(pickle.dumps(value, 3))[2:-1]


def in_json(random, data):
    """Replace, drop or rename one value at any depth, also within a string that holds JSON."""
    places = []

    def visit(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            places.append((node, key))
            if isinstance(child, dict | list):
                visit(child)

    visit(tree := json.loads(data))
    (node, key), (other, other_key) = random.choice(places), random.choice(places)
    if key == "treeckpt.values" or key == "treeckpt.per_rank":
        node[key] = in_json(random, node[key]).decode()
    elif (chance := random.random()) < 0.15:
        del node[key]
    elif chance < 0.3 and isinstance(node, dict):
        node[random.choice(["", "x", f"{key}.x", str(other_key)])] = node.pop(key)
    else:
        node[key] = random.choice(
            [random.choice(NUMBERS), random.choice(ODD), json.loads(json.dumps(other[other_key]))]
        )
    return json.dumps(tree).encode()


def in_npy(random, data):
    """Replace one field of a .npy file's header, or damage what follows that."""
    end = 10 + int.from_bytes(data[8:10], "little")
    if random.random() < 0.3:
        return data[:end] + in_content(random, data[end:])
    header = ast.literal_eval(data[10:end].decode())
    shapes = [(), (0,), (-1,), (True,), (1,) * 70, (0, 2**62), (2**20, 2**20), (random.choice(NUMBERS),)]
    dtypes = ["|O", "<U0", "<U9", "|S3", "|V0", "|V2", ">c8", "<f16", "<M8[s]", "(2,)<f4", "T", [("a", "|O")]]
    field, values = random.choice([("shape", shapes), ("descr", dtypes), ("fortran_order", [True, False])])
    header[field] = random.choice(values * 3 + ODD)
    text = ascii(header).encode()
    return data[:8] + len(text).to_bytes(2, "little") + text + data[end:]


def in_content(random, data):
    """Damage what a file says, and leave its container sound: an archive's CRCs, or the length of a header."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
            names = old.namelist()
            main = [name for name in names if name.endswith(("/data.pkl", ".npy"))] or names
            chosen = random.choice([main[0]] * 4 + [main[-1]] * 4 + [random.choice(names), names[-2]])
            for name in names:
                content = old.read(name)
                content = in_content(random, content) if name == chosen and content else content
                new.writestr(name, content, old.getinfo(name).compress_type)
        return buffer.getvalue()
    if data.startswith(b"\x93NUMPY\x01") and random.random() < 0.85:
        return in_npy(random, data)
    if data[8:10] == b'{"':
        end = 8 + int.from_bytes(data[:8], "little")
        header = in_content(random, data[8:end])
        return len(header).to_bytes(8, "little") + header + data[end:]
    if random.random() < 0.85 and data.startswith((b'{"', b"{\n")):
        with contextlib.suppress(ValueError):  # A data file of OCDBT may only begin with JSON.
            return in_json(random, data)
    if random.random() < 0.85 and data.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return in_pickle(random, data)
    return in_bytes(random, data)
