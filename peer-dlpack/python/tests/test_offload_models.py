"""Models of transformers and timm give the same output offloaded as resident."""

import copy

import pytest
from offload_support import least_budget, offload, streamed
from support import need
from torch_support import assert_same_bytes, torch

import peer_dlpack.torch as pdt

pytestmark = pytest.mark.gpu

TEXT = {"vocab_size": 1000, "hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
DECODER = TEXT | {"intermediate_size": 512, "num_key_value_heads": 2}
T5 = TEXT | {"d_ff": 512, "num_decoder_layers": 4, "decoder_start_token_id": 0}
LANGUAGE_MODELS = {
    "llama": DECODER | {"tie_word_embeddings": True},
    "gpt2": TEXT,
    "mixtral": DECODER | {"num_local_experts": 4},
    "qwen2_moe": DECODER
    | {"num_experts": 8, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 128},
    "t5": T5,
    "bart": TEXT | {"decoder_layers": 4, "decoder_attention_heads": 4},
    "switch_transformers": T5 | {"num_layers": 4, "num_experts": 4},
}
BUDGETS = {
    "least": lambda model: least_budget(model, "cuda:0"),
    "none": lambda model: None,
    "half": lambda model: sum(it.nbytes for it in model.parameters()) // 2,
}


def language_model(name, **changes):
    transformers = need("transformers")
    config = transformers.AutoConfig.for_model(name, **LANGUAGE_MODELS[name] | changes)
    kind = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config).eval()


def outputs(model):
    ids = torch.arange(3, 27, device=model.device).view(2, 12)
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    generated = model.generate(ids, max_new_tokens=5, do_sample=False, **options)
    with torch.inference_mode():
        return [generated.sequences, *generated.logits, model(ids, **more).logits]


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_language_models(name, dtype):
    model = language_model(name).to(dtype)
    expected = outputs(copy.deepcopy(model).cuda())
    for budget in BUDGETS.values():
        handle = pdt.offload(model, "cuda", budget=budget(model))
        assert streamed(model)
        for ours, theirs in zip(outputs(model), expected, strict=True):
            assert_same_bytes(ours, theirs)
        handle.remove()


@pytest.mark.parametrize("pin_limit", [None, 0])
def test_a_checkpoint_is_loaded_offloaded_and_saved(tmp_path, pin_limit):
    original = language_model("llama", tie_word_embeddings=pin_limit is None)
    original.save_pretrained(tmp_path / "first")
    model = type(original).from_pretrained(tmp_path / "first")
    offload(model, "cuda:0", pin_limit=pin_limit)
    model.save_pretrained(tmp_path / "second")
    expected = outputs(original.cuda())[-1]
    assert_same_bytes(outputs(model)[-1], expected)
    assert_same_bytes(
        outputs(type(model).from_pretrained(tmp_path / "second").cuda())[-1], expected
    )


@pytest.mark.parametrize(
    "name", ["resnet18", "convnext_atto", "efficientnet_b0", "vit_tiny_patch16_224"]
)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_image_models(name, memory_format):
    model = need("timm").create_model(name).eval().to(memory_format=memory_format)
    x = torch.randn(2, 3, 224, 224, device="cuda")
    with torch.no_grad():
        expected = copy.deepcopy(model).cuda()(x)
        for budget in BUDGETS.values():
            handle = pdt.offload(model, "cuda", budget=budget(model))
            assert streamed(model)
            assert_same_bytes(model(x), expected)
            assert_same_bytes(model(x), expected)
            handle.remove()
