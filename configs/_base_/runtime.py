# What every recipe shares, whatever its task.
custom_imports = dict(imports=["swin_mm.plugin"])

# The learning rates are for 16 images per optimizer step. StepTrainLoop reaches that on any
# number of devices by accumulation.
auto_scale_lr = dict(enable=False, base_batch_size=16)

optim_wrapper = dict(
    type="OptimWrapper",
    constructor="GroupedOptimWrapperConstructor",
    optimizer=dict(type="AdamW", betas=(0.9, 0.999), fused=True),
    paramwise_cfg=dict(
        custom_keys={
            name: dict(decay_mult=0.0)
            for name in ("absolute_pos_embed", "relative_position_bias_table", "norm")
        }
    ),
)

val_cfg = dict(type="ValLoop")
test_cfg = dict(type="TestLoop")
default_hooks = dict(
    logger=dict(type="LoggerHook", interval=50),
    checkpoint=dict(type="SafeCheckpointHook", minutes=15),
    scores=dict(type="ScoreFileHook"),
    plot=dict(type="PlotHook"),
)
env_cfg = dict(
    cudnn_benchmark=False,
    mp_cfg=dict(mp_start_method="fork", opencv_num_threads=0),
    dist_cfg=dict(backend="nccl"),
)
log_level = "INFO"
load_from = None
resume = False
