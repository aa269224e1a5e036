"""The small cases that the speed benchmark gives both to opconform and to a bare loop."""

import random


def small_calls(count, seed=0):
    """Distinct float32 forward calls, a fifth from each family: (operator, tensor shapes, other arguments)."""
    rng, seen = random.Random(seed), {}
    while len(seen) < count:
        n, c, h, w = rng.randint(1, 4), rng.randint(1, 12), rng.randint(5, 22), rng.randint(5, 22)
        x, k = (n, c, h, w), rng.randint(1, 3)
        family = len(seen) % 5
        if family == 0:
            options = {"stride": rng.randint(1, 2), "padding": rng.randint(0, 1)}
            call = "conv2d", (x, (rng.randint(1, 8), c, k, k)), options
        elif family == 1:
            op = rng.choice(("avg_pool2d", "max_pool2d", "adaptive_avg_pool2d"))
            call = op, (x,), {"output_size": k + 1} if "adaptive" in op else {"kernel_size": k + 1, "stride": 2}
        elif family == 2:
            mode = rng.choice(("constant", "reflect", "replicate", "circular"))
            call = "pad", (x,), {"pad": tuple(rng.randint(0, 3) for _ in range(4)), "mode": mode}
        elif family == 3:
            call = "group_norm", ((n, c * k, h, w),), {"num_groups": k}
        elif (kind := rng.randrange(4)) == 0:
            call = "grid_sample", (x, (n, k + 3, k + 4, 2)), {"align_corners": True}
        elif kind == 1:
            call = "pixel_shuffle", ((n, 4 * k, h, w),), {"upscale_factor": 2}
        else:
            size = (rng.randint(4, 24), rng.randint(4, 24))
            call = "interpolate", (x,), {"size": size, "mode": ("nearest", "bilinear")[kind % 2]}
        seen[case_line(*call)] = call
    return list(seen.values())


def case_line(op, shapes, options):
    arguments = [f"f32{list(shape)}" for shape in shapes] + [f"{name}={value!r}" for name, value in options.items()]
    return f"{op}({', '.join(arguments)})"
