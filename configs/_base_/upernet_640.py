# UperNet on ADE20K with 640×640 crops. The authors released no such config; the sizes are mmseg's.
_base_ = ["upernet.py", "ade20k_160k.py"]

model = dict(data_preprocessor=dict(size=(640, 640)))
_base_.train_dataloader.dataset.pipeline[2].scale = (2560, 640)
_base_.train_dataloader.dataset.pipeline[3].crop_size = (640, 640)
_base_.val_dataloader.dataset.pipeline[1].scale = (2560, 640)
_base_.test_dataloader.dataset.pipeline[1].scale = (2560, 640)
tta = dict(scales=[(4 * short, short) for short in range(320, 1121, 160)])
