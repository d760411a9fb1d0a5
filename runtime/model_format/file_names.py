"""The names of the files in a model directory."""

# Files that only an export has.
CPU_GRAPH_FILE = "model.onnx"
GPU_GRAPH_FILE = "model_fp16.onnx"
ENCODER_GRAPH_FILE = "encoder_model.onnx"
DECODER_GRAPH_FILE = "decoder_model_merged.onnx"
WEIGHT_FILE = "model.onnx.data"
MANIFEST_FILE = "qmoe.json"
GENAI_FILE = "genai_config.json"

# Files that a checkpoint has too.
CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
TOKENIZER_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
# Legacy files with parts of the three above.
OLD_SPECIAL_TOKENS_FILE = "special_tokens_map.json"
OLD_ADDED_TOKENS_FILE = "added_tokens.json"
OLD_TEMPLATE_FILE = "chat_template.json"

# The small files that describe a model and its tokenizer.
CONFIG_FILES = (
    CONFIG_FILE,
    GENERATION_FILE,
    TOKENIZER_FILE,
    TOKENIZER_CONFIG_FILE,
    TEMPLATE_FILE,
    OLD_SPECIAL_TOKENS_FILE,
    OLD_ADDED_TOKENS_FILE,
    OLD_TEMPLATE_FILE,
)
