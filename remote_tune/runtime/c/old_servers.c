/* A server of release 0.1.0 has no runtime of its own, and calls these in a trial's library. */
#include "team.h"

enum { RT_FAILED = -1, RT_OUT_OF_MEMORY = -2 };

typedef struct {
    void *kernel;
    int count;
    void **buffers;
} rt_call;

/* That server puts the calling thread back on its own cores afterwards. */
PUBLIC int rt_start(int threads, const int *cores, int core_count) {
    size_t wide[core_count + 1];
    core_set before;
    for (int i = 0; i < core_count; i++) wide[i] = (size_t)cores[i];
    return join_team((size_t)threads, wide, (size_t)core_count) || begin_turn(&before) ? RT_FAILED
                                                                                       : 0;
}

PUBLIC void rt_stop(void) {
    end_turn(&(core_set){{0}});
    leave_team();
}

static int call_kernel(const rt_call *call) {
    tensor tensors[call->count + 1];
    any arguments[call->count + 1], result = {0};
    for (int i = 0; i < call->count; i++) {
        tensors[i] = (tensor){.data = call->buffers[i], .device_type = DEVICE_CPU};
        arguments[i] = (any){.type_index = TYPE_TENSOR};
        arguments[i].pointer = &tensors[i];
    }
    int status = ((packed_function)call->kernel)(NULL, arguments, call->count, &result);
    return status && workspace_ran_out() ? RT_OUT_OF_MEMORY : status;
}

PUBLIC int rt_time(const rt_call *calls, int count, int repeat, double *seconds) {
    double began_ms = now_ms();
    while (repeat--)
        for (int i = 0; i < count; i++) TRY(call_kernel(&calls[i]));
    *seconds = (now_ms() - began_ms) / 1e3;
    return 0;
}
