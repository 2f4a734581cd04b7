/* An executable's way into main() on Android, which the NDK would supply. */
#include "system.h"

typedef struct {
    void *const *preinit, *const *init, *const *fini;
} structors;

int main(void);
_Noreturn void __libc_init(void *stack, void (*unused)(void), int (*main)(void), const structors *);

__attribute__((used)) static void enter_libc(void *stack) {
    static void *const none[] = {(void *)-1, NULL};
    static const structors lists = {none, none, none};
    __libc_init(stack, NULL, main, &lists);
}

__asm__(".text\n.globl _start\n_start: mov x29, #0\nmov x30, #0\nmov x0, sp\nb enter_libc");
