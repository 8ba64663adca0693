/** Describes a kernel's state with a label and a sentence. The toolbar and the panel both show them. */

import type { LabIcon } from '@jupyterlab/ui-components';

import { inert, isolationName } from './format';
import { hollowShieldIcon, noShieldIcon, shieldIcon } from './icons';
import type { KernelModel } from './kernel-model';

export interface Summary {
  /** The tone is `safe` only while a warden on this machine reports that it runs the kernel's sandbox. */
  tone: 'safe' | 'warning' | 'exposed' | 'neutral';
  icon: LabIcon;
  label: string;
  text: string;
}

export function summaryOf(kernel: KernelModel): Summary {
  const neutral = { tone: 'neutral', icon: hollowShieldIcon } as const;
  const exposed = { tone: 'exposed', icon: noShieldIcon, label: 'Not sandboxed' } as const;
  const { state, error } = kernel;
  if (error && kernel.unresponsive) {
    return { tone: 'warning', icon: hollowShieldIcon, label: 'Sandbox not responding', text: error };
  }
  switch (state?.kind) {
    case 'running': {
      const { isolation } = state.status;
      if (state.log_removed) {
        const text =
          'This kernel’s audit log was removed, so its sandbox ends when it next does something. Start a new kernel.';
        return { tone: 'warning', icon: hollowShieldIcon, label: 'Audit log removed', text };
      }
      if (state.status.outputs === 'unfiltered') {
        const label = `${isolation === 'container' ? 'Container, unfiltered' : 'Unfiltered'} (weaker)`;
        const text =
          'This kernel’s outputs can run scripts with your Jupyter login. Run only code that you trust.';
        return { tone: 'warning', icon: hollowShieldIcon, label, text };
      }
      if (isolation === 'container') {
        const text =
          'This kernel runs in a container, which shares the Linux of its machine. Run only code that you trust.';
        return { tone: 'warning', icon: hollowShieldIcon, label: 'Container (weaker)', text };
      }
      const where = isolation === 'gvisor' ? 'gVisor' : `a ${isolationName(isolation)}`;
      return { tone: 'safe', icon: shieldIcon, label: 'Sandboxed', text: `This kernel runs in ${where}.` };
    }
    case 'plain':
      return {
        ...exposed,
        text: 'This kernel is not in a sandbox of this server. Its code may reach your files, credentials and network.',
      };
    case 'remote': {
      const where = `This kernel runs behind the gateway at ${inert(state.gateway)}`;
      return state.listed_as_sandboxed
        ? {
            ...neutral,
            label: 'Remote sandbox',
            text: `${where}, which lists it as sandboxed. This server cannot check that.`,
          }
        : { ...exposed, text: `${where}, which does not list it as sandboxed.` };
    }
    case 'stopped':
      if (state.failure) {
        const text = inert(state.failure.message, '\n');
        return { tone: 'warning', icon: hollowShieldIcon, label: 'Sandbox cannot start', text };
      }
      return state.reason === 'lifetime'
        ? {
            ...neutral,
            label: 'Sandbox expired',
            text: 'This sandbox reached its lifetime. Restart the kernel to go on.',
          }
        : { ...neutral, label: 'Sandbox stopped', text: 'No sandbox is running for this kernel.' };
    default:
      return error
        ? { ...neutral, label: 'Sandbox unknown', text: error }
        : state
          ? { ...neutral, label: 'Sandbox unknown', text: 'The server does not know how this kernel runs.' }
          : { ...neutral, label: 'Checking…', text: 'Asking the server how this kernel runs.' };
  }
}
