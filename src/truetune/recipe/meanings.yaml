# What each key means, for the JSON Schema and docs/recipe.md. Types and defaults come from schema.py.
output: The run folder. By default `runs/<model>-<hash>`, where the hash covers the data and the maths.
seed: Of the sample order, the validation split, initial values and dropout

model: The base model
model.name: A hub id or a folder
model.trust_remote_code: Whether the model's own code may run
model.init: "`random` builds the model from its config alone. Otherwise a missing tensor is an error."
model.precision: The compute type. `auto` is bf16 on a GPU that has it. Trained weights and optimizer state are always fp32.
model.keep_fp32: Patterns for more tensors that are never rounded
model.config: "Values that replace those in the model's `config.json`, such as `{rope_theta: 1e6}`. The export has them, and an adapter gets its own `base/`. A key that the config lacks is an error."
model.tokenizer: Another hub id or folder, whose tokenizer and chat template are used and exported

data: What is trained on
data.train: A file, a glob, a data set's folder or hub id, a source as a mapping, or a list of these
data.validation: The same, or the fraction of the training rows to hold out
data.columns: "Your column for each role, such as `{prompt: question, completion: answer}`. Detected when empty."
data.ignore_columns: Columns that are never read. Name one here if it only looks like a flag, a verdict or a reply.
data.prompt_template: Builds the prompt from columns in braces. `{{` and `}}` are literal braces.
data.encoding: Of text files that are not UTF-8 or UTF-16, such as `cp1252`
data.chat_template: Jinja text, a Jinja file, `plain` or `none`, in the place of the model's. The export carries it.
data.template_args: Variables for the template, such as `enable_thinking`. It has to use each.
data.train_on: Every reply, only a chat's last, or every token
data.max_length: "Tokens in a sample, by default the model's context. Above the context it is an error, unless `overlong` drops or cuts: then the context is the limit."
data.overlong: What becomes of a longer sample. One that keeps no target is a faulty row.
data.invalid: What becomes of a faulty row, such as a broken line or an unknown role. `drop_empty` drops only those with nothing to train on.
data.allow_omissions: Trains a chat although the template leaves out its tools, a message or a trained reply's reasoning. Otherwise that is a faulty row.
data.shuffle: A new order in each epoch. `false` is file order.
data.packing: Samples run end to end where a probe shows that to be exact, and else in padded batches. `true` makes the latter an error.
data.date: For templates that print today's date. By default the day of the first start.

source: An entry of `data.train` or `data.validation` that needs more than its path. A validation source takes training's `columns`, `prompt_template`, `system_prompt` and `tokenise_apart` where it has none.
source.path: A file, a glob, a folder or a hub id, or a list
source.name: Of a validation source. Beside the loss over all, the metrics then have `validation_loss/NAME`.
source.format: Reads files of any ending in that format
source.subset: Of a data set, or a workbook's sheet
source.split: Of a data set, by default `train` or `validation`. It may have a slice, such as `train[:1000]`.
source.shuffle_seed: "`datasets` shuffles the split before its slice is taken. Rows are then numbered in that order."
source.limit: Only the first so many rows are read
source.columns: In the place of `data.columns`
source.prompt_template: In the place of `data.prompt_template`
source.system_prompt: For chats that have none. An empty one keeps a template from writing its own.
source.tokenise_apart: Without a template, a prompt and its completion are tokenised each by itself, with nothing between them
source.encoding: In the place of `data.encoding`

lora: "Without this section the whole model is trained. `lora: {}` or any of its keys selects LoRA."
lora.rank: At most 16,384
lora.alpha: By default twice the rank
lora.dropout: The share that is dropped
lora.dropout_on: The adapter's input, as in peft, or its output
lora.targets: "`all-linear` is every linear layer and routed expert that peft can adapt, except the output layer. Or patterns: a list, or text with commas."
lora.exclude: Patterns to leave out
lora.optional: Those patterns of `targets` and `exclude` that may match nothing, in a recipe for several models
lora.init: "How A is drawn: as in peft, or Xavier normal. B starts at zero."
lora.expert_rank: "`divided` gives routed experts the rank divided by the number of experts that a token uses"

vision: For image-text models
vision.tower: "`adapted` is LoRA, and `trained` is in full. `auto` is the first if there is a `lora` section, and else the second."
vision.projector: The same. `auto` leaves it frozen if the data has no image, or if `lora.targets` reaches no layer of it.
vision.language: The same
vision.processor: "Settings of the image processor, such as `{size: {longest_edge: 1024}}`. The export has them. An unknown key is an error."
vision.fetch: Whether images may be downloaded from their URLs

train: The steps
train.epochs: Passes over the data
train.step_limit: Ends the run before its epochs do
train.steps: "Instead of both: exactly this many steps, over as many epochs as that takes"
train.batch_size: Samples in a step, over all ranks. An epoch's short last batch is a step.
train.batch_tokens: "Instead of `batch_size`: samples are taken in order while they fit"
train.pack_tokens: Divides `batch_tokens` into packs of this size. A sample that does not fit begins the next pack.
train.balancing_loss: The weight of a mixture of experts' balancing loss. By default the model's own, if its config switches that loss on.
train.micro_batch_tokens: Tokens in one forward pass. It changes memory and speed only. A longer sample goes alone.
train.validate_every: Steps. With validation data, the start and the end are always validated.
train.activation_checkpointing: Whether blocks are computed again in the backward pass, to save their activations
train.compile: Whether `torch.compile` runs on each block. It stays off, with a note, if it fails or changes a gradient. On several ranks, a model that breaks a working compiler ends the run before its first step.
train.peak_tflops: One rank's peak in the compute type, for `mfu` in the metrics. By default the GPU's, if known.

optimizer: The update
optimizer.name: "`adam` adds the weight decay to the gradient"
optimizer.lr: The peak learning rate. By default `2e-5`, or `2e-4` with LoRA unless a tower or language model is trained in full beside it.
optimizer.betas: Adam's
optimizer.eps: Adam's
optimizer.weight_decay: Of every trained parameter
optimizer.clip_norm: Of the whole gradient. `null` never clips.
optimizer.schedule: "`wsd` is constant, and then linear"
optimizer.warmup_steps: "`auto` is a twentieth of the steps, at most 100"
optimizer.warmup_fraction: Of the steps, rounded down. A number in `warmup_steps` is then its limit.
optimizer.start_lr: The rate of step 1. Warm-up then reaches `lr` in the step after it.
optimizer.min_lr: The floor of the decay
optimizer.decay_steps: After so many steps, warm-up included, the rate is at its floor. By default all.
optimizer.cooldown_steps: The linear part of `wsd`. By default a fifth of the steps after warm-up.

parallel: The layout. Data parallelism (FSDP2) takes the ranks that are left.
parallel.replicas: Copies of the sharded model (HSDP)
parallel.tensor: Ranks that divide each matrix
parallel.sequence: Whether the tensor ranks also divide the tokens between layers
parallel.pipeline: Ranks that divide the layers
parallel.virtual_stages: Stages on each pipeline rank
parallel.context: Ranks that divide each row of tokens
parallel.expert: Ranks that divide the experts, out of the data ranks
parallel.reshard_after_forward: Whether a block's weights are freed after the forward pass and gathered again for the backward pass
parallel.timeout_seconds: How long all ranks may stand still before the job counts as hung. Slow work, such as loading or saving, does not count.

checkpoint: Saving
checkpoint.every: Steps between checkpoints. By default there is one every 10 minutes. The last step is always saved.
checkpoint.keep: How many of the newest are kept

export: The result
export.dtype: "`source` is each tensor's type in the base model. `auto` is that type, or a wider one if rounding would [lose the training](verification.md#the-exports-type). Adapters are always fp32."

report: The run's `report.html`
report.answers: How many validation prompts are answered before and after training

trackers: Where metrics go beside `metrics.jsonl`. Each is off unless it is `true` or has a key.
trackers.tensorboard: TensorBoard
trackers.tensorboard.folder: A folder for several runs, in which each gets one of its own name. By default the curves are in `tensorboard/` in the run folder
trackers.wandb: Weights & Biases
trackers.wandb.project: The project
trackers.wandb.entity: The user or team
trackers.wandb.name: By default the run folder's
trackers.wandb.group: A group of runs
trackers.wandb.tags: A list, or text with commas
trackers.wandb.mode: By default as `WANDB_MODE` says, or else online
trackers.mlflow: MLflow
trackers.mlflow.uri: By default `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the run folder
trackers.mlflow.experiment: It is made if it is new
trackers.mlflow.name: By default the run folder's

rehearsal: For `truetune rehearse`
rehearsal.reload_tensor: The checkpoint is also reloaded under tensor parallelism on so many ranks

env: Variables that each rank has before it imports torch. `${NAME}` reads the environment, and `null` unsets.

slurm: For `truetune submit`
slurm.nodes: Asked of Slurm
slurm.gpus_per_node: Asked of Slurm
slurm.ranks_per_node: By default one for each GPU, or 1
slurm.cpus_per_node: By default 4 for each GPU, or 1 for each rank. Left to Slurm if a directive asks for CPUs or whole nodes.
slurm.time: In any of Slurm's forms, such as `90`, `4:00:00` or `2-12`. By default the partition's.
slurm.account: Slurm's
slurm.partition: Slurm's
slurm.job_name: By default the run folder's name
slurm.directives: More options for sbatch, such as `--qos=high`. They come last, and so win. One for memory or whole nodes replaces the planned memory. The limit belongs in `time`.
slurm.setup: Shell lines that run first. One that fails ends the job. No other value is ever run by the shell.
slurm.srun_options: More arguments for srun, such as a container's
slurm.python: The interpreter on the nodes. By default the one that submits.
slurm.save_seconds: How long before the time limit the job is told to stop. A step and a checkpoint have to fit in it. By default 300, or a quarter of `time` if that is less.
slurm.restarts: How many failures the job survives, over all its requeues
