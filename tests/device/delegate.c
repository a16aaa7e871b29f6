/* A LiteRT delegate that takes the float32 ADD ops of two tensors of one size.
 * Its option `offset` is added to each result, which plants a fault.
 * No wheel has LiteRT's C headers, so the leading fields of its structures are declared here. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int size, data[]; } Ints;
typedef struct Context Context;
typedef struct Delegate Delegate;
typedef struct { Ints *inputs, *outputs, *intermediates, *temporaries; void *user_data; } Node;

typedef struct {
  int type;
  float *data;
  Ints *dims;
  float scale;
  int zero_point, allocation_type;
  size_t bytes;
  char rest[64];
} Tensor;

typedef struct {
  void *(*init)(Context *, const char *, size_t);
  void (*free)(Context *, void *);
  int (*prepare)(Context *, Node *);
  int (*invoke)(Context *, Node *);
  void *profiling_string;
  int32_t builtin_code;
  const char *custom_name;
  int version;
  void *registration_external, *async_kernel;
  uint64_t inplace_operator;
} Registration;

struct Context {
  size_t tensors_size;
  int (*GetExecutionPlan)(Context *, Ints **);
  Tensor *tensors;
  void *impl, *ResizeTensor, *ReportError, *AddTensors;
  int (*GetNodeAndRegistration)(Context *, int, Node **, Registration **);
  int (*ReplaceNodeSubsetsWithDelegateKernels)(Context *, Registration, const Ints *, Delegate *);
};

struct Delegate {
  void *data;
  int (*Prepare)(Context *, Delegate *);
  void *copy_from, *copy_to, *free_handle;
  int64_t flags;
  void *opaque_builder;
  float offset;
};

typedef struct { Delegate *delegate; Ints *nodes; } Params;
typedef struct { float offset; int count, tensors[][3]; } Sums;

enum { ADD = 0, FLOAT32 = 1 };

static void *init(Context *context, const char *buffer, size_t length) {
  const Params *params = (const Params *)buffer;
  Sums *sums = malloc(sizeof(Sums) + params->nodes->size * sizeof(int[3]));
  sums->offset = params->delegate->offset;
  sums->count = params->nodes->size;
  for (int i = 0; i < sums->count; i++) {
    Node *node;
    Registration *op;
    context->GetNodeAndRegistration(context, params->nodes->data[i], &node, &op);
    memcpy(sums->tensors[i], node->inputs->data, sizeof(int[2]));
    sums->tensors[i][2] = node->outputs->data[0];
  }
  return sums;
}

static void release(Context *context, void *sums) { free(sums); }

/* A tensor between two of its ops would get no memory, so the tests' models have none. */
static int invoke(Context *context, Node *node) {
  const Sums *sums = node->user_data;
  for (int i = 0; i < sums->count; i++) {
    Tensor *a = &context->tensors[sums->tensors[i][0]], *b = &context->tensors[sums->tensors[i][1]];
    Tensor *out = &context->tensors[sums->tensors[i][2]];
    for (size_t n = 0; n < out->bytes / sizeof(float); n++)
      out->data[n] = a->data[n] + b->data[n] + sums->offset;
  }
  return 0;
}

static int prepare(Context *context, Delegate *delegate) {
  Ints *plan;
  context->GetExecutionPlan(context, &plan);
  Ints *taken = calloc(plan->size + 1, sizeof(int));
  for (int i = 0; i < plan->size; i++) {
    Node *node;
    Registration *op;
    context->GetNodeAndRegistration(context, plan->data[i], &node, &op);
    if (op->builtin_code != ADD) continue;
    Tensor *a = &context->tensors[node->inputs->data[0]];
    Tensor *b = &context->tensors[node->inputs->data[1]];
    if (a->type == FLOAT32 && a->bytes == b->bytes) taken->data[taken->size++] = plan->data[i];
  }
  Registration kernel = {.init = init, .free = release, .invoke = invoke, .custom_name = "Sums"};
  int status = context->ReplaceNodeSubsetsWithDelegateKernels(context, kernel, taken, delegate);
  free(taken);
  return status;
}

Delegate *tflite_plugin_create_delegate(char **keys, char **values, size_t count,
                                        void (*report)(const char *)) {
  Delegate *delegate = calloc(1, sizeof(Delegate));
  delegate->Prepare = prepare;
  for (size_t i = 0; i < count; i++) {
    if (strcmp(keys[i], "offset")) {
      report("Its only option is offset");
      free(delegate);
      return NULL;
    }
    delegate->offset = atof(values[i]);
  }
  return delegate;
}

void tflite_plugin_destroy_delegate(Delegate *delegate) { free(delegate); }
