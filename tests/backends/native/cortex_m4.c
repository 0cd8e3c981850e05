/* Start a Cortex-M4, run the model's self-test, and hand its result to the emulator. */
#include <stddef.h>
#include <stdint.h>

#include "m.h"

int m_self_test(void *workspace);

static _Alignas(64) uint8_t workspace[M_WORKSPACE_BYTES];

static void leave(uint32_t status) {
    uint32_t block[2] = {0x20026, status}; /* semihosting: the application exits */
    __asm__ volatile("mov r1, %0\n mov r0, #0x20\n bkpt 0xab" : : "r"(block) : "r0", "r1", "memory");
}

static void fault(void) { leave(99); }

#define STACK_END 0x20100000u
#define STACK_BYTES 2048

void reset(void) {
    *(volatile uint32_t *)0xE000ED88 |= 0xFu << 20; /* switch the FPU on */
    __asm__ volatile("dsb\n isb");
    int status = m_self_test(workspace);
    /* The emulator's memory starts as zeros, so any other value under the allowance is the stack's. */
    for (uint32_t at = STACK_END - 4 * STACK_BYTES; at < STACK_END - STACK_BYTES; at += 4)
        if (*(volatile uint32_t *)at) status = 98;
    leave((uint32_t)status);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {(void (*)(void))STACK_END, reset,
                                                                                   fault, fault};
