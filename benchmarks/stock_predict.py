"""Run by predict.py in the stock environment: CONFIG WEIGHTS OUT IMAGE... → seconds per image."""

import sys
import time
from functools import partial

from mmengine.config import Config

config, weights, out, *images = sys.argv[1:]
if Config.fromfile(config).default_scope == "mmdet":
    from mmdet.apis import DetInferencer

    predict = partial(DetInferencer(config, weights), no_save_pred=False)
else:
    from mmseg.apis import MMSegInferencer

    predict = MMSegInferencer(config, weights)
predict(images[:1], out_dir=f"{out}-warm")
start = time.perf_counter()
predict(images, out_dir=out)
print(f"\n{(time.perf_counter() - start) / len(images)}")
