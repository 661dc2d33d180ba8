"""Compares `load` with `from_pretrained`, and `export` with `save_pretrained`, on tiny models of many architectures.

`python -m tests.integrations.architectures` checks every causal language model of transformers and the `OTHERS`, and
lists those that do not pass. Give it names of classes to check only those. The tests check a sample.
"""

import sys
import tempfile
import traceback
import warnings
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import treeckpt
from tests.integrations.hub_models import assert_same_folder, assert_same_model, on_meta, randomised, tensors
from treeckpt.integrations import huggingface

CAUSAL = sorted(set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()))
OTHERS = """
    AlbertForMaskedLM BertForPreTraining BertModel DebertaV2ForMaskedLM DistilBertForQuestionAnswering
    ElectraForPreTraining EsmForMaskedLM ModernBertForMaskedLM MPNetModel NomicBertModel RobertaForTokenClassification
    BartForConditionalGeneration M2M100ForConditionalGeneration MarianMTModel PegasusForConditionalGeneration
    SwitchTransformersForConditionalGeneration T5ForConditionalGeneration
    HubertForCTC MoonshineForConditionalGeneration Qwen2AudioForConditionalGeneration SpeechT5ForSpeechToText
    Speech2TextForConditionalGeneration VoxtralForConditionalGeneration Wav2Vec2ForCTC WavLMModel
    WhisperForConditionalGeneration
    BeitForImageClassification ConvNextModel Dinov2Model ResNetForImageClassification SwinModel
    ViTForImageClassification
    BlipForConditionalGeneration CLIPModel Ernie4_5_VLMoeForConditionalGeneration Idefics3ForConditionalGeneration
    InternVLForConditionalGeneration Llama4ForConditionalGeneration LlavaForConditionalGeneration
    LlavaNextForConditionalGeneration Mistral3ForConditionalGeneration PaliGemmaForConditionalGeneration
    Qwen2VLForConditionalGeneration Qwen2_5_VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration SiglipModel
""".split()  # noqa: SIM905

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "projection_dim out_hidden_size attention_hidden_size hidden_size_global encoder_hidden_size",
    48: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner dff "
    "intermediate_size_mlp dense_intermediate_size shared_intermediate_size feed_forward_size hidden_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size q_lora_rank "
    "kv_lora_rank expert_ffn_hidden_size hidden_size_per_layer_input o_lora_rank",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads",
    11: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    128: "unpadded_vocab_size encoder_hash_byte_group_vocab "
    "vocab_size vocab_size_per_layer_input decoder_vocab_size max_position_embeddings n_positions",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = {"num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth"}
_MOST_PARAMETERS = 40_000_000
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8}
SETTINGS = {
    "BambaForCausalLM": _MAMBA,
    "GraniteMoeHybridForCausalLM": _MAMBA,
    "DbrxForCausalLM": {"attn_config": {"rope_theta": 1e4}},
    "Dots1ForCausalLM": {"n_routed_experts": 11, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "HunYuanDenseV1ForCausalLM": {"head_dim": 8},
    "HunYuanMoEV1ForCausalLM": {"head_dim": 8},
    "Lfm2MoeForCausalLM": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "Mamba2ForCausalLM": {"hidden_size": 32, "num_heads": 4, "head_dim": 16, "n_groups": 1},
    "MinistralForCausalLM": {"head_dim": 8},
    "CohereCompassForCausalLM": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "Gemma4AssistantForCausalLM": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    },
    "Kolibri1_1ForCausalLM": {"index_num_heads": 1},
    "Qwen4ExpForCausalLM": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "ReformerModelWithLMHead": {"is_decoder": True, "axial_pos_embds_dim": [16, 16]},
    "XLNetLMHeadModel": {"d_head": 8},
    "EsmForMaskedLM": {"vocab_size": 33},
    "Ernie4_5_VLMoeForConditionalGeneration": {
        "text_config": {
            "moe_intermediate_size": [16, 8],
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]},
        }
    },
    "NemotronForCausalLM": {"num_key_value_heads": 4},
}
"""For the classes whose default config does not build once it is shrunk, what else to set."""
KNOWN_DIFFERENCES = {"ZayaForCausalLM": "from_pretrained overwrites the last stored balancing bias with -1"}


class NoTinyModelError(Exception):
    """transformers itself does not build, save or load the tiny model."""


def shrunk(settings, depth):
    """A config's dict with small sizes. With `depth`, it has at most that many layers."""
    layers = next((settings[name] for name in sorted(_DEPTHS) if type(settings.get(name)) is int), None)
    result = {}
    for name, value in settings.items():
        if name == "per_layer_config" and value and depth:
            value = {layer: shrunk(own, depth) for layer, own in value.items() if int(layer) < depth}
        elif isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = shrunk(value, depth)
        elif type(value) is int and name in _SMALL:
            value = min(value, _SMALL[name])
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = min(value, 127)
        elif depth and type(value) is int and name in _DEPTHS:
            value = min(value, depth)
        elif depth and isinstance(value, list) and len(value) == layers:
            value = value[:depth]
        result[name] = value
    return result


def _default_settings(config_class, name):
    try:
        settings = config_class().to_dict()
    except Exception:  # Some have defaults that they refuse themselves.
        settings = config_class(**deepcopy(SETTINGS.get(name, {}))).to_dict()
    for key, value in SETTINGS.get(name, {}).items():
        settings[key] = (settings.get(key) or {}) | value if isinstance(value, dict) else value
    return settings


def tiny_model(name):
    kind, failure = getattr(transformers, name), None
    for depth in (4, 10, None):
        try:
            config = kind.config_class.from_dict(shrunk(_default_settings(kind.config_class, name), depth))
            with torch.device("meta"):
                count = kind(deepcopy(config)).num_parameters()
            if count > _MOST_PARAMETERS:
                raise ValueError(f"it still has {count} parameters")
            model = kind(config)
        except Exception as error:
            failure = failure or error
            continue
        return randomised(model)
    raise NoTinyModelError(repr(failure))


def check(name, folder):
    model = tiny_model(name)
    try:
        deepcopy(model).save_pretrained(folder / "new")
        expected, report = type(model).from_pretrained(folder / "new", output_loading_info=True)
        deepcopy(expected).save_pretrained(folder / "saved again")
    except Exception as error:
        raise NoTinyModelError(repr(error)) from error
    if report["missing_keys"] or report["unexpected_keys"]:
        raise NoTinyModelError(f"from_pretrained does not take back what save_pretrained wrote: {report}")

    huggingface.export(model, folder / "live")
    assert_same_folder(folder / "live", folder / "new")
    treeckpt.save({"model": model}, folder / "native")
    huggingface.export(folder / "native", folder / "from checkpoint", config=folder / "new")
    assert_same_folder(folder / "from checkpoint", folder / "new")

    loaded = huggingface.load(on_meta(type(model), folder / "new"), folder / "new")
    assert_same_model(loaded, expected)
    huggingface.export(loaded, folder / "loaded")
    assert_same_folder(folder / "loaded", folder / "saved again")
    emptied = on_meta(type(model), folder / "new").to_empty(device="cpu")
    for tensor in tensors(emptied).values():
        tensor.fill_(1)
    assert_same_model(huggingface.load(emptied, folder / "new"), expected)
    halved = huggingface.load(on_meta(type(model), folder / "new", dtype=torch.bfloat16), folder / "new")
    assert_same_model(halved, type(model).from_pretrained(folder / "new", dtype=torch.bfloat16))


def main(names):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", treeckpt.CheckpointWarning)
    counts = {"pass": 0, "fail": 0, "differ as known": 0, "have no tiny model": 0}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(name, Path(folder))
                counts["pass"] += 1
            except NoTinyModelError as error:
                counts["have no tiny model"] += 1
                print(f"{name} has no tiny model: {error!s:.300}", flush=True)
            except Exception as error:
                if name in KNOWN_DIFFERENCES and isinstance(error, AssertionError):
                    counts["differ as known"] += 1
                    print(f"{name} differs, since {KNOWN_DIFFERENCES[name]}: {error}", flush=True)
                    continue
                counts["fail"] += 1
                place = traceback.extract_tb(error.__traceback__)[1].line
                print(f"{name} FAILS at `{place}`: {error!r:.500}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return counts["fail"]


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:] or CAUSAL + OTHERS)))
