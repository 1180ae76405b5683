# For `swin-mm test --tta`: the test size × 0.8, 1 and 1.2. The paper has none for these detectors.
tta = dict(scales=[(1066, 640), (1333, 800), (1600, 960)], flip=True)
