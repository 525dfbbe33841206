"""A ComfyUI node that loads a Wan VAE and accelerates it. Copy this file into ComfyUI's custom_nodes directory."""

import logging

import comfy.model_patcher
import nodes

import avkernels


class AcceleratedVAELoader(nodes.VAELoader):
    DESCRIPTION = "Loads a VAE as Load VAE does. Wan 2.1 and Wan 2.2 then run on avkernels."

    def load_vae(self, vae_name):
        (vae,) = super().load_vae(vae_name)
        report = avkernels.accelerate(vae.first_stage_model)
        logging.info("%s", report)
        if report.replaced:
            # The kernels read weights in place, so the VAE is loaded whole instead of being streamed layer by layer.
            model, previous = vae.first_stage_model.to(vae.vae_dtype), vae.patcher
            vae.patcher = comfy.model_patcher.ModelPatcher(model, previous.load_device, previous.offload_device)
            vae.patcher.cached_patcher_init = previous.cached_patcher_init
            vae.disable_offload = True
        return (vae,)


NODE_CLASS_MAPPINGS = {"AvkernelsVAELoader": AcceleratedVAELoader}
NODE_DISPLAY_NAME_MAPPINGS = {"AvkernelsVAELoader": "Load VAE (avkernels)"}
