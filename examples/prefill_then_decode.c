// Runs a prompt through one layer of a checkpoint on the fastest device, then decodes.
//
//   prefill_then_decode_c MODEL_FOLDER LAYER_INDEX
#include <attnkit/attnkit.h>

#include <stdio.h>
#include <stdlib.h>

enum { kPromptTokens = 100, kDecodeSteps = 3, kBf16Bytes = 2 };

static void check(attnkit_status status) {
  if (status == ATTNKIT_OK) return;
  fprintf(stderr, "%s\n", attnkit_last_error());
  exit(1);
}

int main(int argc, char** argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: prefill_then_decode_c MODEL_FOLDER LAYER_INDEX\n");
    return 2;
  }
  attnkit_context* context;
  attnkit_layer* layer;
  attnkit_cache* cache;
  check(attnkit_context_create(NULL, &context));
  check(attnkit_layer_load(context, argv[1], atoi(argv[2]), ATTNKIT_BF16, &layer));
  check(attnkit_cache_create(context, layer, 1, kPromptTokens + kDecodeSteps, &cache));

  const int64_t hidden = attnkit_layer_hidden_size(layer);
  attnkit_buffer* input;
  attnkit_buffer* output;
  check(attnkit_buffer_create(context, kPromptTokens * hidden * kBf16Bytes, &input));
  check(attnkit_buffer_create(context, kPromptTokens * hidden * kBf16Bytes, &output));
  void* x = attnkit_buffer_data(input);
  void* y = attnkit_buffer_data(output);
  float* values = malloc(kPromptTokens * hidden * sizeof(float));
  if (values == NULL) return 1;

  for (int step = 0; step <= kDecodeSteps; ++step) {
    const int64_t tokens = step == 0 ? kPromptTokens : 1;
    const int64_t count = tokens * hidden;
    // Random rows stand in for the hidden states that the rest of a model would supply.
    for (int64_t i = 0; i < count; ++i) values[i] = (float)(2.0 * rand() / RAND_MAX - 1);
    check(attnkit_upload(context, x, ATTNKIT_BF16, values, count));
    check(attnkit_forward(context, cache, &tokens, 1, x, y, NULL));
    check(attnkit_download(context, values, y, ATTNKIT_BF16, count));
    printf("%d new tokens; the last output value is %g\n", (int)tokens, values[count - 1]);
  }

  free(values);
  attnkit_buffer_destroy(output);
  attnkit_buffer_destroy(input);
  attnkit_cache_destroy(cache);
  attnkit_layer_destroy(layer);
  attnkit_context_destroy(context);
  return 0;
}
