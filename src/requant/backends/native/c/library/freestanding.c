/* What a compiler expects of the C library. A library links to none, so it loads beside any. */
#include <stddef.h>

__attribute__((no_builtin)) void *memcpy(void *restrict to, const void *restrict from, size_t count) {
    for (size_t i = 0; i < count; i++) ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

__attribute__((no_builtin)) void *memset(void *to, int value, size_t count) {
    for (size_t i = 0; i < count; i++) ((char *)to)[i] = (char)value;
    return to;
}

#ifdef _WIN32
int DllMainCRTStartup(void *module, unsigned long reason, void *reserved) {
    (void)module, (void)reason, (void)reserved;
    return 1;
}

/* Windows grows a stack one page at a time, so a function with a large frame first has each of its pages touched. */
#if defined(__x86_64__)
__asm__(".globl ___chkstk_ms\n"
        "___chkstk_ms:\n" /* rax has the bytes, and no register may change */
        "    push %rcx\n"
        "    xor %ecx, %ecx\n"
        "1:  sub $4096, %rcx\n"
        "    testb $0, 16(%rsp, %rcx)\n"
        "    push %rcx\n"
        "    add %rax, %rcx\n"
        "    pop %rcx\n"
        "    jg 1b\n"
        "    pop %rcx\n"
        "    ret\n");
#else
__asm__(".globl __chkstk\n"
        "__chkstk:\n" /* x15 has the bytes over 16, and only x16 and x17 may change */
        "    lsl x16, x15, #4\n"
        "    mov x17, sp\n"
        "1:  sub x17, x17, #4096\n"
        "    ldr xzr, [x17]\n"
        "    subs x16, x16, #4096\n"
        "    b.gt 1b\n"
        "    ret\n");
#endif
#endif
