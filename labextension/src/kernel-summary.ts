/** Describes a kernel's state with a label and a sentence. The toolbar and the panel both show them. */

import type { LabIcon } from '@jupyterlab/ui-components';

import { inert, isolationName } from './format';
import { hollowShieldIcon, noShieldIcon, pausedIcon, rewindIcon, shieldIcon } from './icons';
import type { Activity, KernelModel } from './kernel-model';

export interface Summary {
  /** The tone is `safe` only while a warden, here or on the gateway's machine, reports that it runs the kernel's sandbox. */
  tone: 'safe' | 'warning' | 'exposed' | 'neutral';
  icon: LabIcon;
  label: string;
  text: string;
}

const ACTIVITIES: Record<Activity, [label: string, text: string]> = {
  saving: ['Saving…', 'A checkpoint is being taken.'],
  rewinding: ['Rewinding…', 'The sandbox is being restored from a checkpoint.'],
  resuming: ['Resuming…', 'The sandbox is being restored from its pause.'],
};

/** Describes a sandbox that runs no code just now. */
export function interruptionOf({ activity, status, saved, state, id, gateway }: KernelModel): Summary | null {
  const doing = status && (activity ?? (status.state === 'rewinding' ? 'rewinding' : null));
  if (doing) {
    const [label, text] = ACTIVITIES[doing];
    const icon = doing === 'rewinding' ? rewindIcon : hollowShieldIcon;
    return { tone: 'neutral', icon, label, text: `${text} Cells wait until that is done.` };
  }
  const paused = { tone: 'neutral', icon: pausedIcon, label: 'Sandbox paused' } as const;
  if (status?.state === 'paused') {
    return {
      ...paused,
      text: 'This sandbox is paused, and its variables are on disk. Running a cell resumes it.',
    };
  }
  if (state?.kind === 'stopped' && !state.failure && saved?.paused) {
    return {
      ...paused,
      text: `It has no process. To resume it, run${gateway ? ' on the gateway’s machine' : ''}: jupyter sandbox resume ${id.slice(0, 8)}`,
    };
  }
  return null;
}

export function summaryOf(kernel: KernelModel): Summary {
  const neutral = { tone: 'neutral', icon: hollowShieldIcon } as const;
  const exposed = { tone: 'exposed', icon: noShieldIcon, label: 'Not sandboxed' } as const;
  const { state, error } = kernel;
  if (error && kernel.unresponsive) {
    return { tone: 'warning', icon: hollowShieldIcon, label: 'Sandbox not responding', text: error };
  }
  const interruption = !kernel.logRemoved && !kernel.needsRestart && interruptionOf(kernel);
  if (interruption) {
    return interruption;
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
      if (state.status.unlisted_driver) {
        const text =
          'This kernel’s GPU has a driver that gVisor is not tested with. Run only code that you trust.';
        return { tone: 'warning', icon: hollowShieldIcon, label: 'Unlisted driver (weaker)', text };
      }
      const where = isolation === 'gvisor' ? 'gVisor' : `a ${isolationName(isolation)}`;
      const [label, text] = kernel.gateway
        ? ['Remote sandbox', `The gateway at ${kernel.gateway} reports that this kernel runs in ${where}.`]
        : ['Sandboxed', `This kernel runs in ${where}.`];
      return { tone: 'safe', icon: shieldIcon, label, text };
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
